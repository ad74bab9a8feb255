//! What fair scheduling, device time and the trace cost a real model.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ctxrt::TraceOptions;
use ctxrt_gpt2::{Launching, Tenant};

use super::{TENANTS, Workload, tenants};
use crate::harness::Bench;
use crate::rig::Rig;
use crate::rows::fair::fairly;

pub fn run(bench: &mut Bench, rig: &Rig, workload: &Workload) -> Result<()> {
    let several = |count, launching| tenants(count, &rig.device.context(), &workload.model.launching(launching));
    for count in [TENANTS, 64] {
        let name = format!("gpt2/fair/{count:02}");
        if !bench.wants(&name) {
            continue;
        }
        let count = bench.scaled(count);
        let (mut fair, mut plain) = (several(count, Launching::Plain)?, several(count, Launching::Plain)?);
        let mut batched = several(count, Launching::Batch)?;
        bench
            .row(name, format!("A token of GPT-2 by plain launches with fair scheduling, {count} tenants"))
            .at_most(if count > TENANTS { 3 } else { 7 })
            .target(1.0)
            .ours(|| fairly(rig, || workload.sample_ours(&mut fair)))
            .against("without", || workload.sample_ours(&mut plain))
            .against("batches", || workload.sample_ours(&mut batched))
            .run()?;
    }
    if !bench.wants("gpt2/observed") {
        return Ok(());
    }

    let batched = || several(TENANTS, Launching::Batch);
    let (mut observed, mut off, mut split) = (batched()?, batched()?, batched()?);
    bench
        .row("gpt2/observed/device-time", "A token of GPT-2 in batches, 8 tenants, with device time measured")
        .fine()
        .target(0.97)
        .ours(|| with_device_time(workload, &mut observed))
        .against("off", || workload.sample_ours(&mut off))
        .run()?;
    if bench.wants("gpt2/observed/worker") {
        let worker = rig.device.workers().spares(0).build()?.take()?;
        let in_worker = || tenants(TENANTS, &worker.context(), &workload.model);
        let (mut observed, mut off) = (in_worker()?, in_worker()?);
        bench
            .row("gpt2/observed/worker", "The same as graphs in a worker, where every token has timestamps")
            .ours(|| with_device_time(workload, &mut observed))
            .against("off", || workload.sample_ours(&mut off))
            .run()?;
    }

    let file = tempfile::NamedTempFile::new()?;
    let traced = |tenants: &mut [Tenant], keeps_batches| {
        ctxrt::start_trace_with(file.path(), &TraceOptions::new().keep_batches(keeps_batches))?;
        let sample = workload.sample_ours(tenants);
        ctxrt::stop_trace()?;
        sample
    };
    bench
        .row("gpt2/observed/trace", "8 tenants in batches, with a trace that keeps them")
        .target(0.9)
        .ours(|| traced(&mut observed, true))
        .against("off", || workload.sample_ours(&mut off))
        .against("the full trace", || traced(&mut split, false))
        .run()
}

/// A sample with device time on. It fails if none was counted, or more than can be.
fn with_device_time(workload: &Workload, tenants: &mut [Tenant]) -> Result<f64> {
    let total = |tenants: &[Tenant]| tenants.iter().map(|it| it.context().stats().device_time).sum::<Duration>();
    let (before, start) = (total(tenants), Instant::now());
    tenants.iter().for_each(|tenant| tenant.context().measure_device_time(true));
    let sample = workload.sample_ours(tenants)?;
    tenants.iter().for_each(|tenant| tenant.context().measure_device_time(false));
    let (mean, most) = ((total(tenants) - before) / tenants.len() as u32, start.elapsed());
    ensure!(!mean.is_zero() && mean <= most, "a tenant's device time was {mean:?}, in {most:?}");
    Ok(sample)
}
