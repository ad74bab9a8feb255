//! Faults, `fork` and `exit`.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

cases! {
    a_fault_ends_every_wait_callback_and_future[Kernels, OwnProcess],
    health_finds_a_fault_that_nobody_waited_for[Kernels, OwnProcess],
    a_batch_leaves_its_kernels_fault_to_the_next_call[Kernels, OwnProcess],
    a_forked_child_gets_a_named_error[OwnProcess],
    the_process_exits_with_live_handles_and_queued_work,
    a_callback_ends_the_process,
    a_library_outlasts_the_destructor_of_a_state,
}

fn a_fault_ends_every_wait_callback_and_future() -> Outcome {
    let faulty = own_tenant("faulty")?;
    let (dependent, behind_a_task) = (faulty.with_new_stream()?, faulty.with_new_stream()?);
    let neighbour = device().context().name("neighbour").build()?;
    let (mut data, pinned) = (faulty.stream.zeros::<u32>(MIB)?, faulty.context.pinned::<u32>(1)?);
    let (hold, task) = (faulty.hold()?, behind_a_task.hold_on_host()?);
    faulty.fault()?;
    faulty.stream.fill(&mut data, 1)?;
    faulty.stream.copy(pinned.as_write(), data.slice(..1)?)?;
    let event = faulty.stream.record_timed_event()?;
    dependent.stream.wait(&event)?;
    let timed = |outcome| (outcome, Instant::now());
    let replies = [
        on_complete(&faulty.stream, timed)?,
        on_complete(&dependent.stream, timed)?,
        host_task(&dependent.stream, timed)?,
    ];
    let waits: [&(dyn Fn() -> ctxrt::Result<()> + Sync); 9] = [
        &|| faulty.stream.synchronize(),
        &|| faulty.stream.synchronize_timeout(PATIENCE),
        &|| faulty.context.synchronize(),
        &|| event.synchronize(),
        &|| dependent.stream.download(&data).map(drop),
        &|| behind_a_task.stream.synchronize(),
        &|| pinned.read().map(drop),
        &|| block_on(faulty.stream.completion()),
        &|| block_on(faulty.stream.download_async(&data)).map(drop),
    ];
    let ends: Vec<_> = thread::scope(|scope| {
        let waiters = waits.map(|wait| scope.spawn(move || timed(wait())));
        thread::sleep(2 * MOMENT);
        hold.release();
        waiters.map(join).into_iter().chain(replies.iter().map(Reply::get)).collect()
    });
    let times = || ends.iter().map(|(_, time)| *time);
    let spread = times().max().zip(times().min()).map(|(last, first)| last - first);
    assert!(spread < Some(Duration::from_secs(1)), "the last wait ended {spread:?} after the first");

    // The first fault is kept.
    let fault = fails(faulty.context.health(), DeviceFault, &["faulty"]).to_string();
    let cause = fault.split_once(": ").ok_or("the message has no cause")?.1;
    for outcome in
        ends.into_iter().map(|(outcome, _)| outcome).chain([faulty.exercise(1), faulty.context.enter().map(drop)])
    {
        fails(outcome, DeviceFault, &[cause]);
    }
    if uses_worker() {
        neighbour.health()?;
    } else {
        fails(neighbour.health(), DeviceFault, &["neighbour", cause]);
        fails(device().context().build(), DeviceFault, &[cause]);
    }
    drop(task);
    fails(faulty.context.close_timeout(PATIENCE), DeviceFault, &[cause]);
    Ok(())
}

fn health_finds_a_fault_that_nobody_waited_for() -> Outcome {
    let faulty = own_tenant("faulty")?;
    faulty.context.health()?;
    faulty.with_new_stream()?.fault()?;
    eventually("the fault is found", || faulty.context.health().is_err_and(|error| error.kind() == DeviceFault));
    Ok(())
}

/// Otherwise it would depend on timing whether the batch reports it, which a plain launch never does.
fn a_batch_leaves_its_kernels_fault_to_the_next_call() -> Outcome {
    let faulty = own_tenant("faulty")?;
    faulty.stream.batch(|| faulty.fault().map(|()| fails(faulty.stream.synchronize(), DeviceFault, &[])))?;
    fails(faulty.stream.synchronize(), DeviceFault, &[]);
    Ok(())
}

fn a_forked_child_gets_a_named_error() -> Outcome {
    let tenant = own_tenant("parent")?.with_new_stream()?;
    let counted = cuda_stand_in();
    let (device, data, pinned) = (device(), tenant.stream.upload(&[1u32, 2])?, tenant.context.pinned::<u8>(1)?);
    let (event, mut future) = (tenant.stream.record_timed_event()?, tenant.stream.download_async(&data));
    let (graph, scope) = (tenant.context.record(|_| Ok(()))?, tenant.context.enter()?);
    tenant.stream.synchronize()?;
    // The child must not inherit a lock of the stand-in's from a thread that is still at work.
    thread::sleep(5 * MOMENT);
    counted.map(|control| control.take_thread_calls());

    // SAFETY: the child uses only the runtime, which is made for this, and the allocator, which glibc keeps usable.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let failed = panics(|| {
            let refusals = [
                Device::best().map(drop),
                device.default_context().map(drop),
                device.context().build().map(drop),
                Context::current().map(drop),
                tenant.exercise(1),
                tenant.stream.synchronize(),
                tenant.stream.on_complete(drop),
                tenant.context.close(),
                event.synchronize(),
                pinned.read().map(drop),
                block_on(&mut future).map(drop),
            ];
            for refusal in refusals {
                fails(refusal, Forked, &["fork"]);
            }
            drop((tenant, data, pinned, event, future, graph, scope));
            assert_eq!(counted.map(|control| control.take_thread_calls()).unwrap_or_default(), []);
        });
        if is_hardware(&device) && device.backend() == Backend::Ascend {
            // SAFETY: ending the process is always safe. CANN's own exit handlers crash in a forked child.
            unsafe { libc::_exit(failed.into()) }
        }
        std::process::exit(failed.into());
    }
    let mut status = -1;
    // SAFETY: this waits for our own child, and writes one integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(block_on(future)?, [1, 2]);
    Ok(tenant.exercise(1)?)
}

fn the_process_exits_with_live_handles_and_queued_work() -> Outcome {
    let output = as_program(&[], || {
        let (busy, held, quick) = (own_tenant("busy")?, tenant()?, tenant()?);
        let data = held.stream.zeros::<u8>(MIB)?;
        let hold = held.hold_on_host()?;
        let mut future = held.stream.download_async(&data);
        assert!(poll_once(&mut future).is_pending());
        busy.delay(5 * MOMENT)?;
        busy.stream.on_complete(drop)?;
        for _ in 0..500 {
            quick.stream.zeros::<u8>(1)?;
            quick.stream.on_complete(drop)?;
        }
        std::mem::forget((busy.context.enter()?, busy, held, quick, data, hold, future));
        Ok(())
    })?;
    assert!(output.status.success() && output.stdout.is_empty() && output.stderr.is_empty(), "{output:?}");
    Ok(())
}

fn a_callback_ends_the_process() -> Outcome {
    let output = as_program(&[], || {
        let tenant = tenant()?;
        tenant.stream.host_task(|_| std::process::exit(7))?;
        let _ = tenant.exercise(1);
        thread::sleep(PATIENCE);
        Ok(())
    })?;
    assert!(output.status.code() == Some(7) && output.stderr.is_empty(), "{output:?}");
    Ok(())
}

fn a_library_outlasts_the_destructor_of_a_state() -> Outcome {
    static IS_IN_LIBRARY: AtomicBool = AtomicBool::new(false);
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    struct Handle;
    impl Drop for Handle {
        fn drop(&mut self) {
            // SAFETY: the handler is part of this program. A library may add one this late.
            unsafe { libc::atexit(tear_library_down) };
            IS_IN_LIBRARY.store(true, Ordering::SeqCst);
            HAS_BEGUN.store(true, Ordering::SeqCst);
            thread::sleep(5 * MOMENT);
            IS_IN_LIBRARY.store(false, Ordering::SeqCst);
        }
    }
    extern "C" fn tear_library_down() {
        if IS_IN_LIBRARY.load(Ordering::SeqCst) {
            std::process::abort();
        }
    }
    let output = as_program(&[], || {
        let open = |call: &ctxrt::Call| call.state(|| Ok(Handle)).map(drop);
        ctxrt::Functions::new().with("open", open).serve_if_worker();
        device().context().build()?.default_stream().call("open", ())?;
        eventually("the destructor has begun", || HAS_BEGUN.load(Ordering::SeqCst));
        Ok(())
    })?;
    assert!(output.status.success(), "{output:?}");
    Ok(())
}
