//! Pools of workers.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ctxrt::{Bytes, Error, ErrorKind, Frozen, Functions, Isolation, Priority, Result};
use rustix::process::Signal;

use super::processes::{Process, eventually};
use super::tenant::{Journal, Kernels, MIB, Placement, Tenant, device, new_worker, refused};

/// A warm-up has no arguments, so it finds its journal here.
const JOURNAL: &str = "SURVIVAL_JOURNAL";

static WEIGHTS: OnceLock<Frozen<u32>> = OnceLock::new();
static IS_WARM: AtomicBool = AtomicBool::new(false);

pub fn register(functions: Functions) -> Functions {
    functions
        .with("warm up", |call| {
            let journal = Journal::at(std::env::var_os(JOURNAL).unwrap());
            journal.write("started");
            if journal.count("break") > journal.count("mend") {
                return Err(Error::user("no licence"));
            }
            IS_WARM.store(true, Ordering::Relaxed);
            Kernels::of(call).map(drop)
        })
        .with("load weights", |call| {
            let weights = call.stream().upload(&[8u32, 9])?.freeze()?;
            WEIGHTS.set(weights).map_err(|_| Error::user("loaded twice"))
        })
        .with("copy weights", |call| call.stream().copy(call.write::<u32>(0)?, WEIGHTS.get().unwrap()))
        .with("give up", |_| -> Result<()> { Err(Error::custom(ErrorKind::Aborted, "warming", "too cold")) })
        .with("is warm", |_| Ok(vec![IS_WARM.load(Ordering::Relaxed).into()]))
        .with("settings", |call| {
            let (stream, context) = (call.stream(), call.stream().context());
            Ok(format!("{} {:?} {:?} {}", context.name(), context.priority(), stream.priority(), context.units())
                .into_bytes())
        })
}

fn warm_up_journal() -> Journal {
    let journal = Journal::new();
    // SAFETY: no other thread reads the environment now.
    unsafe { std::env::set_var(JOURNAL, journal.path()) };
    journal
}

pub fn spares_are_warm_and_replaced() -> Result<()> {
    let journal = warm_up_journal();
    let workers = device().workers().spares(3).warm_up("warm up").build()?;
    let spares = Process::this().children();
    assert_eq!((workers.ready(), spares.len(), journal.count("started")), (3, 3, 3));
    let tenant = Tenant::in_worker(&workers.take()?, "first")?;
    let process = tenant.process()?;
    assert!(spares.contains(&process));
    assert_eq!(tenant.stream.call("is warm", ())?, [1]);
    eventually(3, || workers.ready());
    assert_eq!(journal.count("started"), 4);

    Process::this()
        .children()
        .into_iter()
        .filter(|child| *child != process)
        .for_each(|spare| spare.signal(Signal::KILL));
    eventually(0, || workers.ready());
    Tenant::in_worker(&workers.take()?, "second")?.check()?;
    eventually(3, || workers.ready());
    drop(workers);
    eventually(BTreeSet::from([process]), || Process::this().children());
    tenant.check()
}

pub fn a_worker_holds_contexts_with_their_own_settings() -> Result<()> {
    let worker = new_worker()?;
    let urgent = worker.context().name("urgent").priority(Priority::High).build()?;
    let confined = worker.context().name("confined").isolation(Isolation::Partition { units: 2 }).build()?;
    assert!(confined.units() < urgent.units());
    let lazy = urgent.create_stream_with_priority(Priority::Low)?;
    assert_eq!(lazy.call("settings", ())?, format!("urgent High Low {}", urgent.units()).as_bytes());
    let expected = format!("confined Normal Normal {}", confined.units());
    assert_eq!(confined.default_stream().call("settings", ())?, expected.as_bytes());
    assert_eq!(Process::this().children().len(), 1);
    refused(worker.context().isolation(Isolation::Process).build(), ErrorKind::InvalidArgument, &["worker"]);

    // Closing gives the units back, though the context's functions have used them too.
    confined.close()?;
    for _ in 0..3 {
        let large = worker.context().isolation(Isolation::Partition { units: urgent.units() * 3 / 4 }).build()?;
        large.default_stream().call("count", ())?;
        large.close()?;
    }
    // So does dropping.
    for _ in 0..3 {
        let large = worker.context().isolation(Isolation::Partition { units: urgent.units() * 3 / 4 }).build()?;
        large.default_stream().call("count", ())?;
        large.synchronize()?;
    }
    worker.abort()?;
    refused(urgent.health(), ErrorKind::Aborted, &[]);
    Ok(())
}

pub fn preloaded_memory_outlives_workers_and_sleep() -> Result<()> {
    let maker = Tenant::new(Placement::Shared)?;
    let weights = maker.stream.upload(&vec![7u32; MIB])?.freeze()?;
    let workers = device().workers().preload(&weights).build()?;
    let [spare] = Vec::from_iter(Process::this().children())[..] else { panic!("not one spare") };
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", spare.0)).unwrap();
    if super::tenant::on_cpu() {
        let covers = |line: &str| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
            end - start >= 4 * MIB as u64 && line.contains("memfd") && line.contains(" r-")
        };
        assert!(maps.lines().any(covers), "{maps}");
    }
    for round in 0..3 {
        let tenant = Tenant::in_worker(&workers.take()?, "reader")?;
        let mut copy = tenant.stream.zeros::<u32>(2)?;
        tenant.stream.call("copy", (&mut copy, weights.slice(MIB - 2..)?))?;
        assert_eq!(tenant.stream.download(&copy)?, [7, 7]);
        refused(tenant.stream.call("crash and wait", ()), ErrorKind::DeviceFault, &[]);
        eventually(1, || workers.ready());
        if round == 0 { maker.context.sleep() } else { maker.context.close() }?;
    }
    Ok(())
}

pub fn a_failing_warm_up_is_named() -> Result<()> {
    let build = |function: &str| device().workers().spares(2).warm_up(function).build();
    refused(build("missing"), ErrorKind::NotFound, &["warm-up", "\"missing\""]);
    refused(build("parse"), ErrorKind::User, &["warm-up", "\"parse\"", "a bad request"]);
    refused(build("panic in state"), ErrorKind::Panicked, &["warm-up", "no state"]);
    refused(build("give up"), ErrorKind::Aborted, &["warm-up", "too cold"]);
    refused(build("crash"), ErrorKind::DeviceFault, &["warm-up", "\"crash\""]);
    refused(build("exit"), ErrorKind::DeviceFault, &["warm-up", "\"exit\""]);
    Ok(())
}

pub fn a_failing_warm_up_backs_off() -> Result<()> {
    let journal = warm_up_journal();
    let workers = device().workers().warm_up("warm up").build()?;
    journal.write("break");
    let (good, begun) = (workers.take()?, Instant::now());
    // Left alone, the pool tries four times. A fifth try would come 0.8 s after the last.
    eventually(5, || journal.count("started"));
    std::thread::sleep(Duration::from_millis(1200));
    assert_eq!(journal.count("started"), 5);

    for _ in 0..200 {
        refused(workers.take(), ErrorKind::User, &["\"warm up\"", "no licence"]);
    }
    assert!(journal.count("started") <= 6 + begun.elapsed().as_secs() as usize / 2, "{:?}", journal.lines());
    journal.write("mend");
    eventually(true, || workers.take().is_ok());
    eventually(1, || workers.ready());
    Tenant::in_worker(&good, "good")?.check()
}

pub fn many_threads_take_workers() -> Result<()> {
    let workers = device().workers().spares(2).build()?;
    let take = || {
        let tenant = Tenant::in_worker(&workers.take()?, "taker")?;
        tenant.check().and_then(|()| Ok((tenant.process()?, tenant)))
    };
    let taken: Vec<_> = std::thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(take)).into_iter().map(|thread| thread.join().unwrap()).collect::<Result<_>>()
    })?;
    assert_eq!(BTreeSet::from_iter(taken.iter().map(|(process, _)| process)).len(), 6);
    eventually((2, 8), || (workers.ready(), Process::this().children().len()));
    Ok(())
}

pub fn what_a_warm_up_freezes_serves_later_contexts() -> Result<()> {
    let worker = device().workers().spares(0).warm_up("load weights").build()?.take()?;
    for name in ["first", "second"] {
        let Tenant { stream, .. } = Tenant::in_worker(&worker, name)?;
        let mut copy = stream.zeros::<u32>(2)?;
        stream.call("copy weights", (&mut copy,))?;
        assert_eq!(stream.download(&copy)?, [8, 9]);
    }
    Ok(())
}

pub fn a_spare_has_pages_for_its_first_growable_buffers() -> Result<()> {
    let tenant = Tenant::in_worker(&new_worker()?, "growing")?;
    let (stream, mut kept) = (&tenant.stream, Vec::new());
    let maps = || stream.call("driver calls", (Bytes(b"cuMemMap"),));
    let mut maps_for = |capacity| -> Result<bool> {
        let (before, mut buffer) = (maps()?, stream.growable::<u8>(capacity)?);
        stream.resize(&mut buffer, MIB)?;
        let has_mapped = maps()? != before;
        stream.fill(&mut buffer, 7)?;
        stream.resize(&mut buffer, 3 * MIB)?;
        tenant.context.sleep()?;
        assert!(stream.download(&buffer)? == [vec![7; MIB], vec![0; 2 * MIB]].concat());
        kept.push(buffer);
        Ok(has_mapped)
    };
    assert!(maps_for(65 << 30)?, "a ready range is too short for this capacity");
    assert_eq!((0..9).map(|_| maps_for(1 << 30)).collect::<Result<Vec<_>>>()?, [&[false; 8][..], &[true]].concat());
    Ok(())
}

pub fn empty_growable_buffers_give_their_ready_pages_back() -> Result<()> {
    let by_budget = |_: &Tenant| device().set_memory_budget(Some(2 * MIB)).and(device().set_memory_budget(None));
    let by_sleep = |tenant: &Tenant| tenant.context.sleep().and(tenant.context.wake());
    for take_back in [by_budget as fn(&Tenant) -> Result<()>, by_sleep, |tenant| tenant.context.trim_cache()] {
        let tenant = Tenant::in_worker(&new_worker()?, "empty")?;
        let mut buffers = (0..8).map(|_| tenant.stream.growable::<u8>(MIB)).collect::<Result<Vec<_>>>()?;
        tenant.stream.resize(&mut buffers[0], 2)?;
        tenant.stream.fill(&mut buffers[0], 7)?;
        assert_eq!(tenant.context.stats().resident_bytes, 2 * MIB);
        let before = tenant.context.available_device_memory()?;
        take_back(&tenant)?;
        eventually(true, || tenant.context.available_device_memory().unwrap() >= before + 14 * MIB);
        buffers.iter_mut().try_for_each(|buffer| tenant.stream.resize(buffer, 3))?;
        assert_eq!(tenant.context.stats().resident_bytes, 16 * MIB);
        assert_eq!([tenant.stream.download(&buffers[0])?, tenant.stream.download(&buffers[7])?], [[7, 7, 0], [0; 3]]);
    }
    Ok(())
}
