//! Whether an operation costs more when many buffers, streams or contexts are live.

use anyhow::Result;
use ctxrt::{Buffer, Launch, Stream};

use super::several;
use crate::harness::{Bench, time, time_each};
use crate::rig::{BLOCK, Rig, WORDS, X};

/// The least ratio that counts as flat.
const FLAT: f64 = 0.9;

/// A stream, and what is live around it.
struct Crowd {
    stream: Stream,
    /// Every stream of the crowd has read it.
    weights: Buffer<u32>,
    buffers: Vec<Buffer<u32>>,
    _neighbours: Vec<Stream>,
}

impl Crowd {
    fn new(rig: &Rig, buffers: usize, streams: usize, contexts: usize) -> Result<Self> {
        let (stream, weights) = (rig.tenant()?.default_stream(), rig.default.default_stream().upload(&[X; WORDS])?);
        let mut neighbours = several(streams - 1, || Ok(stream.context().create_stream()?))?;
        neighbours.extend(several(contexts - 1, || Ok(rig.tenant()?.default_stream()))?);
        // SAFETY: only kernels read the memory, and the host never sees their results.
        let mut buffers = several(2 * buffers, || Ok(unsafe { stream.uninit(WORDS) }?))?;
        // Leaves a gap beside each buffer, so that the cache has as many free blocks.
        buffers = buffers.into_iter().step_by(2).collect();
        for neighbour in &neighbours {
            use_new_buffer(rig, neighbour, &weights, &weights)?;
            neighbour.synchronize()?;
        }
        use_new_buffer(rig, &stream, &weights, &weights)?;
        stream.synchronize()?;
        Ok(Self { stream, weights, buffers, _neighbours: neighbours })
    }

    /// Each step reads one of the first `read` buffers, at random.
    fn sample(&self, rig: &Rig, count: usize, read: usize) -> Result<f64> {
        let mut random = fastrand::Rng::new();
        time(count, || {
            for _ in 0..count {
                use_new_buffer(
                    rig,
                    &self.stream,
                    &self.weights,
                    &self.buffers[random.usize(..self.buffers.len().min(read))],
                )?;
            }
            Ok(self.stream.synchronize()?)
        })
    }

    /// No launch hides the cost here. The sizes differ, so that most come from the cache's full search.
    fn sample_allocations(&self, count: usize) -> Result<f64> {
        let mut lengths = (1..=61).map(|blocks| blocks * 1000).cycle();
        // SAFETY: nothing reads the memory.
        time_each(count, || Ok(drop(unsafe { self.stream.uninit::<u8>(lengths.next().unwrap_or(1)) }?)))
    }
}

fn use_new_buffer(rig: &Rig, stream: &Stream, x: &Buffer<u32>, y: &Buffer<u32>) -> Result<()> {
    // SAFETY: these are the kernel's arguments, each buffer has `WORDS` words, and the host never reads the sum.
    unsafe {
        let mut sum = stream.uninit::<u32>(WORDS)?;
        Ok(stream.launch(&rig.accumulate, Launch::new(1, BLOCK), (WORDS as u32, 1u32, x, y, &mut sum))?)
    }
}

pub fn run(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let (count, thousand) = (bench.scaled(4000), bench.scaled(1000));
    for (name, what, few, sizes) in [
        ("scale/buffers", "100,000 buffers", "10 buffers", (bench.scaled(100_000), 1, 1)),
        ("scale/streams", "1,000 streams", "1 stream", (10, thousand, 1)),
        ("scale/contexts", "1,000 contexts", "1 context", (10, 1, thousand)),
    ] {
        // Each sample has its crowd to itself, since a cost could also lie in what the whole process shares.
        let (small, large) = (|| Crowd::new(rig, 10, 1, 1), || Crowd::new(rig, sizes.0, sizes.1, sizes.2));
        bench
            .row(name, format!("Allocate, launch and free among {what}"))
            .slow()
            .target(FLAT)
            .ours(|| large()?.sample(rig, count, 10))
            .against(few, || small()?.sample(rig, count, 10))
            .run()?;
        if sizes.0 != 10 {
            bench
                .row(
                    format!("{name}-cold"),
                    "The same, reading any of them, so that each launch misses the CPU's cache",
                )
                .slow()
                .ours(|| large()?.sample(rig, count, usize::MAX))
                .against(few, || small()?.sample(rig, count, usize::MAX))
                .run()?;
            bench
                .row(format!("{name}-search"), format!("Allocate and free changing sizes among {what}"))
                .slow()
                .target(FLAT)
                .ours(|| large()?.sample_allocations(count))
                .against(few, || small()?.sample_allocations(count))
                .run()?;
        }
    }
    Ok(())
}
