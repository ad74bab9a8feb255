//! Costs that can be counted. Speed is the benchmark's business.

use crate::support::*;

cases! {
    an_idle_runtime_uses_no_cpu[OwnProcess],
    a_buffer_on_one_stream_costs_no_extra_driver_call[CudaStandIn, OwnProcess],
    moving_a_buffer_to_another_stream_costs_one_wait[CudaStandIn, OwnProcess],
    back_pressure_costs_only_a_stream_that_runs_far_ahead[CudaStandIn, OwnProcess],
    cached_memory_and_pooled_objects_cost_no_driver_call[CudaStandIn, OwnProcess],
    nothing_runs_before_the_first_call[OwnProcess],
    look_ups_take_no_longer_in_a_large_module[CpuDevice],
}

fn an_idle_runtime_uses_no_cpu() -> Outcome {
    const WINDOW: Duration = Duration::from_millis(500);
    let tenant = own_tenant("idle")?;
    // Starts every kind of thread that the runtime has.
    tenant.exercise(1)?;
    let data = tenant.stream.upload(&pattern(0, 5 * MIB))?;
    host_task(&tenant.stream, |_| thread::sleep(MOMENT))?;
    block_on(tenant.stream.download_async(&data))?;
    on_complete(&tenant.stream, |outcome| outcome)?.get()?;
    thread::sleep(5 * MOMENT);

    let (time, wakes) = (processor_time(), sleeps());
    thread::sleep(WINDOW);
    let (time, wakes) = (processor_time() - time, sleeps() - wakes);
    // The clock ticks every 10 ms, and NVIDIA's driver wakes a few times a second. The slowest poll would wake 100 times.
    // CANN has threads of its own that wake 150 times a second.
    let driver_wakes = if is_hardware(&device()) && device().backend() == Backend::Ascend { 75 } else { 0 };
    assert!(time <= WINDOW / 20 && wakes < 50 + driver_wakes, "it used {time:?} and woke {wakes} times in {WINDOW:?}");
    Ok(())
}

/// The driver calls that `body` makes on this thread.
pub fn calls_of(body: impl FnOnce() -> ctxrt::Result<()>) -> Outcome<Vec<(String, u64)>> {
    let control = CudaControl::load();
    control.take_thread_calls();
    body()?;
    Ok(control.take_thread_calls())
}

fn a_buffer_on_one_stream_costs_no_extra_driver_call() -> Outcome {
    let tenant = tenant()?;
    let (a, b, mut sum) =
        (tenant.stream.upload(&[1u32])?, tenant.stream.upload(&[2u32])?, tenant.stream.zeros::<u32>(1)?);
    // SAFETY: each buffer has one element.
    let launch = |_| unsafe { tenant.stream.launch(tenant.kernel("add"), tenant.shape(1), (1u64, &a, &b, &mut sum)) };
    assert_eq!(calls_of(|| (0..100).try_for_each(launch))?, [("cuLaunchKernelEx".into(), 100)]);
    assert_eq!(calls_of(|| tenant.stream.fill(&mut sum, 1))?, [("cuMemsetD32Async".into(), 1)]);
    let control = CudaControl::load();
    assert_eq!(control.calls("cuStreamWaitEvent"), 0);
    Ok(())
}

fn moving_a_buffer_to_another_stream_costs_one_wait() -> Outcome {
    let (first, second, control) = (tenant()?, tenant()?, CudaControl::load());
    let data = first.stream.zeros(1)?;
    let hold = first.hold()?;
    first.update(&data, 1, 1)?;
    let records = control.calls("cuEventRecord");
    (0..10).try_for_each(|_| second.update(&data, 1, 1))?;
    assert_eq!((control.calls("cuEventRecord") - records, control.calls("cuStreamWaitEvent")), (1, 1));
    hold.release();
    // Work that is known to have ended needs no wait.
    second.stream.synchronize()?;
    assert_eq!(calls_of(|| first.update(&data, 1, 1))?, [("cuLaunchKernelEx".into(), 1)]);
    Ok(())
}

fn back_pressure_costs_only_a_stream_that_runs_far_ahead() -> Outcome {
    let (tenant, control) = (tenant()?, CudaControl::load());
    let data = tenant.stream.zeros(1)?;
    let burst = |launches| (0..launches).try_for_each(|_| tenant.update(&data, 1, 1)).and(tenant.stream.synchronize());
    let calls = || ["cuEventCreate", "cuEventRecord", "cuEventSynchronize"].map(|name| control.calls(name));
    (0..3).try_for_each(|_| burst(250))?;
    assert_eq!(calls(), [0; 3]);
    // With the kernel that holds it, this is all that the stream takes without a wait.
    let hold = tenant.hold()?;
    (1..3 * 256).try_for_each(|_| tenant.update(&data, 1, 1))?;
    assert_eq!(calls(), [2, 2, 0]);
    hold.release();
    Ok(())
}

fn cached_memory_and_pooled_objects_cost_no_driver_call() -> Outcome {
    let Tenant { context, stream, .. } = tenant()?;
    let churn = || {
        // SAFETY: it is never read.
        unsafe { stream.uninit::<u8>(MIB) }?;
        context.create_stream()?;
        stream.record_event()?;
        device().context().build()?.close()
    };
    churn()?;
    // A new context only asks whether other code has reset the primary one.
    assert_eq!(calls_of(|| (0..10).try_for_each(|_| churn()))?, [("cuCtxGetId".to_owned(), 10)]);
    Ok(())
}

fn nothing_runs_before_the_first_call() -> Outcome {
    assert_eq!((thread_count(), workers()), (1, Vec::new()));
    let mapped = std::fs::read_to_string("/proc/self/maps")?;
    for library in ["libcuda.", "standin.", "libacl", "libascend"] {
        assert!(!mapped.contains(library), "{library} is loaded");
    }
    Ok(())
}

fn look_ups_take_no_longer_in_a_large_module() -> Outcome {
    const LOOK_UPS: usize = 300;
    let context = builder("look-ups").build()?;
    // The quickest of many look-ups, which a busy host cannot inflate.
    let time_among = |count: usize| {
        let declare = |index| format!(".visible .global .u32 g{index};\n.visible .entry k{index}() {{ ret; }}\n");
        let declarations: String = (0..count).map(declare).collect();
        let module = context.load_module(format!(".version 7.0\n.target sm_70\n.address_size 64\n{declarations}"))?;
        let mut least = [Duration::MAX; 3];
        let look_ups: [&dyn Fn(usize) -> bool; 3] = [
            &|index| module.kernel(&format!("k{index}")).is_ok(),
            &|index| module.global::<u32>(&format!("g{index}")).is_ok(),
            &|index| module.kernel(&format!("absent{index}")).is_err(),
        ];
        for index in count - LOOK_UPS..count {
            for (least, look_up) in least.iter_mut().zip(look_ups) {
                let start = Instant::now();
                assert!(look_up(index));
                *least = start.elapsed().min(*least);
            }
        }
        Outcome::Ok(least)
    };
    let (small, large) = (time_among(LOOK_UPS)?, time_among(60 * LOOK_UPS)?);
    assert!(small.iter().zip(large).all(|(&small, large)| large < 5 * small), "{small:?} became {large:?}");
    Ok(())
}
