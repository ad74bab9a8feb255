//! A few seconds' work at most, whose right answer is known.

use std::time::Duration;

use ctxrt::{Context, Device, Launch, Result, Source, Stream};

const COUNT: u32 = 4096;
const BLOCK: u32 = 128;
const PATIENCE: Duration = Duration::from_secs(30);

/// Old enough for every driver and GPU that ctxrt supports.
const SQUARE_PTX: &str = ".version 7.0\n.target sm_50\n.address_size 64
.visible .entry square(.param .u64 values) {
    .reg .b32 %r<4>; .reg .b64 %a;
    ld.param.u64 %a, [values];
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r0, %r0, %r1, %r2;
    mad.wide.u32 %a, %r0, 4, %a;
    ld.u32 %r3, [%a];
    mul.lo.u32 %r3, %r3, %r3;
    st.u32 [%a], %r3;
    ret;
}";

const SQUARE_SOURCE: &str = r#"extern "C" __global__ void square(unsigned *values) {
    unsigned *value = values + blockIdx.x * blockDim.x + threadIdx.x;
    *value *= *value;
}"#;

/// What was right, or what was wrong.
pub type Verdict = std::result::Result<&'static str, &'static str>;

pub fn run(device: &Device) -> Result<Verdict> {
    let (context, stream) = open(device)?;
    let values: Vec<_> = (0..COUNT).collect();
    let mut copied = stream.zeros::<u32>(values.len())?;
    let zeros = stream.download(&copied)?;
    stream.copy(&mut copied, &stream.upload(&values)?)?;
    Ok(if zeros.iter().any(|&value| value != 0) || stream.download(&copied)? != values {
        Err("a fill or a copy gave wrong data")
    } else if device.properties().compute_capability.is_none() {
        Ok("fills and copies (no kernel, since it runs no PTX)")
    } else {
        square(&context, &stream, SQUARE_PTX.as_bytes())?.map(|()| "fills, copies and a kernel")
    })
}

pub fn run_source(device: &Device) -> Result<Verdict> {
    let (context, stream) = open(device)?;
    // A cached result would show nothing of the compiler.
    let compiled = device.compile(&Source::new("self_test.cu", SQUARE_SOURCE).cache(false))?;
    Ok(square(&context, &stream, compiled.as_ref())?.map(|()| "a kernel compiled from source"))
}

fn open(device: &Device) -> Result<(Context, Stream)> {
    let context = device.context().name(format!("self-test of {}", device.id())).build()?;
    let stream = context.default_stream().with_timeout(PATIENCE);
    Ok((context, stream))
}

fn square(context: &Context, stream: &Stream, image: &[u8]) -> Result<std::result::Result<(), &'static str>> {
    let kernel = context.load_module(image)?.kernel("square")?;
    let mut values = stream.upload(&Vec::from_iter(0..COUNT))?;
    // SAFETY: each of the COUNT threads updates its own element.
    unsafe { stream.launch(&kernel, Launch::new(COUNT / BLOCK, BLOCK), (&mut values,)) }?;
    let is_right = stream.download(&values)?.into_iter().eq((0..COUNT).map(|value| value * value));
    Ok(if is_right { Ok(()) } else { Err("a kernel gave wrong results") })
}
