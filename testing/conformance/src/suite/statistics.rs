//! What an operator can see of a context, and the settings that bound what it costs the host and the driver.

use ctxrt::WaitPolicy;

use super::costs::calls_of;
use super::refusals::counter_ptx;
use crate::support::*;

cases! {
    work_is_counted_on_every_stream_and_stays_counted[Kernels],
    the_queue_depth_counts_a_transfer_once[Kernels],
    time_is_counted_for_waits_and_on_request_for_the_device[SpinningKernel],
    a_wait_counts_after_its_stream_has_gone[SpinningKernel],
    idle_time_is_never_taken_for_foreign_work[Cuda, Kernels, Direct],
    batches_count_their_hits_and_why_they_were_cut[Cuda, Kernels, Direct, OwnProcess],
    a_traced_batch_takes_two_timestamps[CudaStandIn, Direct, OwnProcess],
    queued_commands_share_timestamps[CudaStandIn, Direct, OwnProcess],
    a_timestamp_leaves_the_copy_queue_first[CudaStandIn, Direct, OwnProcess],
    shared_timestamps_count_neither_idle_time_nor_waits[SpinningKernel],
    a_loop_of_short_bursts_is_measured_whatever_follows_it[SpinningKernel],
    a_stopped_worker_holds_up_no_metrics[CpuDevice, Direct, OwnProcess],
    a_device_lists_its_live_contexts[OwnProcess],
    names_stay_text_in_the_metrics[OwnProcess],
    local_memory_is_counted_capped_and_given_back[Cuda, Ptx, Direct, Alone],
    a_blocking_wait_spares_the_processor[SpinningKernel, Direct],
    every_wait_policy_keeps_results_and_time_outs[SpinningKernel],
}

fn work_is_counted_on_every_stream_and_stays_counted() -> Outcome {
    let tenant = own_tenant("counted")?;
    let (other, data) = (tenant.with_new_stream()?, tenant.stream.upload(&[1u32; 100])?);
    tenant.update(&data, 1, 1)?;
    other.stream.batch(|| (0..2).try_for_each(|_| other.update(&data, 1, 1)))?;
    assert_eq!(other.stream.download(&data)?, [4; 100]);
    drop(other);
    let counts = || {
        let stats = tenant.context.stats();
        (stats.launches, stats.copied_bytes, stats.queue_depth)
    };
    tenant.context.synchronize()?;
    assert_eq!(counts(), (3, 800, 0));
    tenant.context.close()?;
    assert_eq!(counts(), (3, 800, 0));
    Ok(())
}

fn the_queue_depth_counts_a_transfer_once() -> Outcome {
    let tenant = own_tenant("deep")?;
    let (data, mut large) = (tenant.stream.zeros::<u32>(1)?, tenant.stream.zeros::<u8>(MIB)?);
    let mut wide = tenant.stream.zeros::<[u32; 3]>(10_000)?;
    tenant.stream.synchronize()?;
    let hold = tenant.hold_on_host()?;
    let depth = || tenant.context.stats().queue_depth;
    (0..3).try_for_each(|_| tenant.update(&data, 1, 1))?;
    assert_eq!(depth(), 4);
    tenant.stream.upload_into(&mut large, &pattern(1, MIB))?;
    assert_eq!(depth(), 5);
    tenant.stream.fill(&mut wide, [1, 2, 3])?;
    assert_eq!(depth(), 6);
    hold.release();
    tenant.stream.synchronize()?;
    assert_eq!(depth(), 0);
    Ok(())
}

fn time_is_counted_for_waits_and_on_request_for_the_device() -> Outcome {
    let tenant = own_tenant("timed")?;
    let run = || -> Outcome<_> {
        let (before, start) = (tenant.context.stats(), Instant::now());
        tenant.delay(4 * MOMENT)?;
        tenant.stream.synchronize()?;
        let (after, took) = (tenant.context.stats(), start.elapsed());
        assert!((Duration::from_nanos(1)..=took).contains(&(after.wait_time - before.wait_time)), "{after:?}");
        Ok((after.device_time - before.device_time, took))
    };
    assert_eq!(run()?.0, Duration::ZERO);
    tenant.context.measure_device_time(true);
    for _ in 0..2 {
        // An idle stream adds nothing.
        thread::sleep(MOMENT);
        let (measured, took) = run()?;
        assert!((3 * MOMENT..=took).contains(&measured), "{measured:?} of {took:?}");
    }
    tenant.context.measure_device_time(false);
    assert_eq!(run()?.0, Duration::ZERO);
    Ok(())
}

fn a_wait_counts_after_its_stream_has_gone() -> Outcome {
    let tenant = Tenant::build(builder("waiting").wait_policy(WaitPolicy::Block))?;
    for _ in 0..5 {
        let (before, other) = (tenant.context.stats().wait_time, tenant.with_new_stream()?);
        other.delay(2 * MOMENT)?;
        let event = other.stream.record_event()?;
        drop(other);
        let start = Instant::now();
        event.synchronize()?;
        let (took, counted) = (start.elapsed(), tenant.context.stats().wait_time - before);
        assert!(took < MOMENT || counted > Duration::ZERO, "nothing of {took:?} was counted");
    }
    Ok(())
}

fn idle_time_is_never_taken_for_foreign_work() -> Outcome {
    let tenant = own_tenant("idle")?;
    let (context, stream, data) = (&tenant.context, &tenant.stream, tenant.stream.zeros::<u32>(1)?);
    let timed_out = || {
        let _hold = tenant.hold_on_host()?;
        fails(stream.with_timeout(MOMENT).with_raw((), drop), TimedOut, &[]);
        Ok(())
    };
    let switched_off = || stream.with_raw((), |_| context.measure_device_time(false));
    for unfinished in [&timed_out as &dyn Fn() -> ctxrt::Result<()>, &switched_off] {
        context.measure_device_time(true);
        unfinished().and_then(|()| stream.synchronize())?;
        let before = context.stats().device_time;
        thread::sleep(5 * MOMENT);
        context.measure_device_time(true);
        let start = Instant::now();
        tenant.update(&data, 1, 1).and_then(|()| stream.synchronize())?;
        let (measured, took) = (context.stats().device_time - before, start.elapsed());
        assert!(measured <= took + MOMENT, "{measured:?} of {took:?}");
    }
    Ok(())
}

fn batches_count_their_hits_and_why_they_were_cut() -> Outcome {
    device().set_fair_scheduling(false);
    let tenant = own_tenant("batched")?;
    let (stream, data) = (&tenant.stream, tenant.stream.zeros::<u32>(1)?);
    let launches = |count| (0..count).try_for_each(|_| tenant.update(&data, 1, 1));
    // Measuring must not undo the graphs.
    tenant.context.measure_device_time(true);
    (0..3).try_for_each(|_| stream.batch(|| launches(4)))?;
    let stats = tenant.context.stats();
    assert_eq!((stats.launches, stats.batch_hits, stats.batch_misses), (12, 8, 4));
    assert_eq!(stats.batch_cuts, Default::default());
    stream.batch(|| {
        launches(1).and_then(|()| stream.fill(data.as_write(), 0))?;
        (0..2).try_for_each(|_| launches(1).and_then(|()| stream.with_raw((), drop)))?;
        (0..3).try_for_each(|_| launches(1).and_then(|()| stream.synchronize()))
    })?;
    let cuts = tenant.context.stats().batch_cuts;
    assert_eq!((cuts.other_work, cuts.foreign_work, cuts.waits), (1, 2, 3));
    assert_eq!(stream.download(&data)?, [5]);
    Ok(())
}

fn a_traced_batch_takes_two_timestamps() -> Outcome {
    device().set_fair_scheduling(false);
    let tenant = own_tenant("timed")?;
    let (stream, data) = (&tenant.stream, tenant.stream.zeros::<u32>(1)?);
    let run = || stream.batch(|| (0..200).try_for_each(|_| tenant.update(&data, 1, 1)));
    let file = tempfile::NamedTempFile::new()?;
    ctxrt::start_trace_with(file.path(), &ctxrt::TraceOptions::new().keep_batches(true))?;
    (0..2).try_for_each(|_| run().and_then(|()| stream.synchronize()))?;
    assert_eq!(driver_calls(["cuGraphLaunch", "cuEventRecord"], run)?, [1, 2]);
    assert_eq!(stream.download(&data)?, [600]);
    Ok(())
}

/// How often this thread calls each of the stand-in's `functions` during `work`.
fn driver_calls<const N: usize>(functions: [&str; N], work: impl FnOnce() -> ctxrt::Result<()>) -> Outcome<[u64; N]> {
    let calls = calls_of(work)?;
    Ok(functions.map(|function| calls.iter().find(|(name, _)| name == function).map_or(0, |(_, count)| *count)))
}

fn queued_commands_share_timestamps() -> Outcome {
    device().set_fair_scheduling(false);
    let tenant = own_tenant("timed")?;
    let data = tenant.stream.zeros::<u32>(1)?;
    let records = || driver_calls(["cuEventRecord"], || (0..10).try_for_each(|_| tenant.update(&data, 1, 1)));
    let hold = tenant.hold()?;
    tenant.context.measure_device_time(true);
    assert_eq!(records()?, [11]);
    // Foreign work may now lie between any two.
    tenant.stream.keep_raw()?;
    assert_eq!(records()?, [20]);
    hold.release();
    assert_eq!(tenant.stream.download(&data)?, [20]);
    Ok(())
}

fn a_timestamp_leaves_the_copy_queue_first() -> Outcome {
    let tenant = own_tenant("timed")?;
    let data = tenant.stream.zeros::<u32>(1)?;
    let fills = || driver_calls(["cuMemsetD32Async"], || tenant.update(&data, 1, 1).and(tenant.stream.synchronize()));
    tenant.stream.download(&data)?;
    assert_eq!(fills()?, [0]);
    tenant.context.measure_device_time(true);
    tenant.stream.download(&data)?;
    assert_eq!([fills()?, fills()?], [[1], [0]]);
    assert_eq!(tenant.stream.download(&data)?, [3]);
    Ok(())
}

fn shared_timestamps_count_neither_idle_time_nor_waits() -> Outcome {
    let (tenant, neighbour) = (own_tenant("timed")?, own_tenant("slow")?);
    tenant.context.measure_device_time(true);
    let start = Instant::now();
    (0..3).try_for_each(|_| tenant.delay(MOMENT))?;
    tenant.stream.record_event()?.synchronize()?;
    let first_three = start.elapsed();
    // Nobody looks at the stream while it falls idle.
    tenant.delay(MOMENT)?;
    thread::sleep(30 * MOMENT);
    tenant.delay(MOMENT)?;
    neighbour.delay(30 * MOMENT)?;
    tenant.stream.wait(&neighbour.stream.record_event()?)?;
    tenant.delay(MOMENT)?;
    tenant.stream.synchronize()?;
    let measured = tenant.context.stats().device_time;
    assert!((5 * MOMENT..first_three + 25 * MOMENT).contains(&measured), "{measured:?}");
    Ok(())
}

/// On CUDA most of these bursts go by the host's clock.
fn a_loop_of_short_bursts_is_measured_whatever_follows_it() -> Outcome {
    let (tenant, burst) = (own_tenant("looping")?, Duration::from_millis(2));
    tenant.context.measure_device_time(true);
    let measured = |work: &dyn Fn() -> ctxrt::Result<()>| -> Outcome<_> {
        let (before, start) = (tenant.context.stats().device_time, Instant::now());
        work().and_then(|()| tenant.stream.synchronize())?;
        Ok((tenant.context.stats().device_time - before, start.elapsed()))
    };
    let bursts = || (0..30).try_for_each(|_| tenant.delay(burst).and_then(|()| tenant.stream.synchronize()));
    let (looping, took) = measured(&bursts)?;
    assert!((27 * burst..=took).contains(&looping), "{looping:?} of {took:?}");
    let (unwatched, _) = measured(&|| tenant.delay(10 * MOMENT).map(|()| thread::sleep(50 * MOMENT)))?;
    assert!((5 * MOMENT..40 * MOMENT).contains(&unwatched), "{unwatched:?}");

    let other = own_tenant("slow")?;
    let host_task = || tenant.stream.host_task(|_| thread::sleep(25 * MOMENT));
    let unmeasured_wait = || {
        tenant.context.measure_device_time(false);
        other.delay(25 * MOMENT)?;
        tenant.stream.wait(&other.stream.record_event()?)
    };
    for pause in [&host_task as &dyn Fn() -> ctxrt::Result<()>, &unmeasured_wait] {
        bursts()?;
        let (paused, _) = measured(&|| tenant.delay(burst).and_then(|()| pause()))?;
        assert!(paused < 20 * MOMENT, "{paused:?}");
    }
    Ok(())
}

fn a_stopped_worker_holds_up_no_metrics() -> Outcome {
    let tenant = tenant_with(Isolation::Process, "stopped")?;
    tenant.context.measure_device_time(true);
    tenant.delay(MOMENT).and_then(|()| tenant.stream.synchronize())?;
    let worker = workers()[0];
    stop(worker);
    let texts = returns("reading the metrics", || [(); 100].map(|()| ctxrt::prometheus_text([&device()])));
    assert!(texts.iter().all(|text| text.contains("context=\"stopped\"")));
    resume(worker);
    eventually("the device time is read", || tenant.context.stats().device_time >= MOMENT);
    Ok(())
}

fn a_device_lists_its_live_contexts() -> Outcome {
    let [kept, closed, dropped, last] = ["listed"; 4].map(|name| builder(name).build());
    let (kept, closed, last) = (kept?, closed?, last?);
    closed.close()?;
    drop(dropped?);
    let listed: Vec<_> = device().contexts().into_iter().filter(|context| context.name() == "listed").collect();
    assert_eq!(listed, [kept, last]);
    Ok(())
}

fn names_stay_text_in_the_metrics() -> Outcome {
    let name = "a\"} 1\nctxrt_asleep{b=\"\\ 名";
    let (first, _second) = (builder(name).build()?, builder(name).build()?);
    first.default_stream().upload(&[0u8; 7])?;
    // Prometheus refuses a series that comes twice.
    let text = ctxrt::prometheus_text([&device(), &device()]);
    let labels = format!(r#"{{device="{}",context="a\"}} 1\nctxrt_asleep{{b=\"\\ 名",id=""#, device().id());
    let copied = text.lines().filter_map(|line| line.strip_prefix("ctxrt_copied_bytes_total")?.strip_prefix(&labels));
    let copied: Vec<_> = copied.filter_map(|rest| rest.split_once("\"} ")).collect();
    assert!(matches!(copied[..], [(one, "7"), (other, "0")] if one != other), "{text}");
    assert!(text.contains("# TYPE ctxrt_copied_bytes_total counter\n") && text.contains("# TYPE ctxrt_asleep gauge\n"));
    Ok(())
}

fn local_memory_is_counted_capped_and_given_back() -> Outcome {
    let gauge = builder("gauge").build()?;
    let launch = |context: &Context, bytes| -> Outcome<_> {
        let (stream, kernel) =
            (context.default_stream(), gauge.load_module(counter_ptx(70, "", bytes))?.kernel("count")?);
        let mut word = stream.zeros::<u32>(1)?;
        // SAFETY: the kernel writes one word.
        Ok(unsafe { stream.launch(&kernel, Launch::new(1, 1), (&mut word,)) }.and_then(|()| stream.synchronize()))
    };
    let (small, large) = (builder("small").build()?, builder("large").build()?);
    launch(&small, 5 << 10)??;
    launch(&large, 17 << 10)??;
    let reserved = small.stats().local_memory_bytes;
    assert!(reserved >= MIB && large.stats().local_memory_bytes == 4 * reserved, "{:?}", large.stats());

    let capped = builder("capped").local_memory_limit(2 * reserved).build()?;
    fails(launch(&capped, 17 << 10)?, OutOfMemory, &["\"count\"", "local memory", &(2 * reserved).to_string()]);
    launch(&capped, 2 << 10)??;
    capped.close()?;

    for (context, share) in [(large, 3), (small, 1)] {
        context.trim_cache()?;
        let before = gauge.available_device_memory()?;
        context.close()?;
        let freed = || gauge.available_device_memory().is_ok_and(|free| free >= before + share * reserved * 9 / 10);
        eventually("the driver has the local memory back", freed);
    }
    Ok(())
}

fn a_blocking_wait_spares_the_processor() -> Outcome {
    let tenant = Tenant::build(builder("patient").wait_policy(WaitPolicy::Block))?;
    tenant.delay(10 * MOMENT)?;
    let before = thread_sleeps();
    tenant.stream.synchronize()?;
    let sleeps = thread_sleeps() - before;
    assert!((10..2000).contains(&sleeps), "the thread slept {sleeps} times");
    Ok(())
}

fn every_wait_policy_keeps_results_and_time_outs() -> Outcome {
    for policy in [WaitPolicy::Spin, WaitPolicy::Yield, WaitPolicy::Block] {
        let tenant = Tenant::build(builder("policy").wait_policy(policy))?;
        tenant.exercise(1)?;
        let hold = tenant.hold()?;
        assert_waits(&tenant.stream);
        hold.release();
        tenant.exercise(2)?;
    }
    Ok(())
}
