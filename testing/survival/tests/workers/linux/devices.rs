//! Which device a worker gets.

use ctxrt::{Backend, Device, ErrorKind, Functions, Isolation, Result};

use super::tenant::{Placement, Tenant, device, new_worker, refused};

pub fn register(functions: Functions) -> Functions {
    functions
        .with("uuid", |call| Ok(call.stream().context().device().properties().uuid.unwrap_or_default().to_vec()))
        .with("work queues", |call| Ok(vec![call.stream().context().device().properties().work_queues as u8]))
        .with("visible devices", |_| Ok(std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default().into_bytes()))
}

fn set_variable(name: &str, value: &str) {
    // SAFETY: no other thread reads the environment now.
    unsafe { std::env::set_var(name, value) };
}

fn uuid_text(device: &Device) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(device.properties().uuid.unwrap()));
    [&digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..]].join("-")
}

pub fn every_spelling_of_a_uuid_opens_its_device() -> Result<()> {
    for device in Backend::Cuda.devices()? {
        let text = uuid_text(&device);
        for prefix in ["", "GPU-", "gpu-", "MIG-", "cuda:", "CUDA:GPU-", " "] {
            for digits in [text.clone(), text.to_uppercase(), text.replace('-', "")] {
                assert_eq!(Device::open(&format!("{prefix}{digits}"))?.id(), device.id());
            }
        }
        refused(Device::open(&format!("cpu:{text}")), ErrorKind::NoDevice, &[&text]);
        for malformed in [&text[1..], &format!("{text}0"), &format!("+{}", &text[1..]), &format!("tpu:{text}")] {
            refused(Device::open(malformed), ErrorKind::InvalidArgument, &[malformed]);
        }
    }
    let unknown = "GPU-ffffffff-ffff-ffff-ffff-ffffffffffff";
    refused(Device::open(unknown), ErrorKind::NoDevice, &[unknown]);
    Ok(())
}

pub fn a_worker_finds_its_device_in_a_changed_environment() -> Result<()> {
    let device = device();
    set_variable("CUDA_VISIBLE_DEVICES", "");
    set_variable("CTXRT_DEVICE", "ascend:7");
    let in_pool = device.workers().build()?.take()?.context();
    for builder in [in_pool, device.context().isolation(Isolation::Process)] {
        let stream = builder.build()?.default_stream();
        assert_eq!(stream.call("uuid", ())?, device.properties().uuid.unwrap_or_default());
        if device.backend() == Backend::Cuda {
            assert!(stream.call("visible devices", ())?.ends_with(uuid_text(&device).as_bytes()));
        }
    }
    set_variable("CTXRT_DEVICE", device.id());
    Ok(())
}

pub fn workers_are_refused_under_mps() -> Result<()> {
    set_variable("CTXRT_STANDIN", "mps");
    for setting in ["", "0"] {
        set_variable("CTXRT_ALLOW_MPS", setting);
        let reason = ["MPS", "fault", "CTXRT_ALLOW_MPS=1"];
        refused(device().workers().build(), ErrorKind::Unsupported, &reason);
        refused(device().context().isolation(Isolation::Process).build(), ErrorKind::Unsupported, &reason);
    }
    Tenant::new(Placement::Shared)?.check()?;
    set_variable("CTXRT_ALLOW_MPS", "1");
    Tenant::in_worker(&new_worker()?, "accepting")?.check()?;
    Tenant::new(Placement::Process)?.check()
}

pub fn a_worker_asks_for_more_work_queues_unless_the_user_has_chosen() -> Result<()> {
    let queues = || new_worker()?.context().build()?.default_stream().call("work queues", ());
    assert_eq!(queues()?, [16]);
    set_variable("CUDA_DEVICE_MAX_CONNECTIONS", "4");
    assert_eq!(queues()?, [4]);
    Ok(())
}
