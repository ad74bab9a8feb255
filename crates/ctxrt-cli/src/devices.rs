//! `ctxrt devices`.

use ctxrt::{Backend, Device, Dim3, ErrorKind};
use indicatif::BinaryBytes;
use serde_json::{Value, json};

use crate::outcome::{Failure, Outcome, print};

/// A broken driver fails the command, but hides no other driver's devices.
pub fn list(as_json: bool) -> Outcome {
    let (mut devices, mut broken) = (Vec::new(), Vec::new());
    for backend in Backend::ALL {
        match backend.devices() {
            Ok(found) => devices.extend(found),
            Err(error) if error.kind() == ErrorKind::NoDriver => {}
            Err(error) => broken.push(format!("{backend}: {error}")),
        }
    }
    if as_json {
        print(format_args!("{:#}", devices.iter().map(to_json).collect::<Value>()))?;
    } else {
        print(table(&devices))?;
    }
    if broken.is_empty() { Ok(()) } else { Err(Failure::Device(broken.join("\n"))) }
}

fn table(devices: &[Device]) -> String {
    let mut rows = vec![["DEVICE", "NAME", "UNITS", "MEMORY", "PTX", "DRIVER"].map(String::from)];
    rows.extend(devices.iter().map(|device| {
        let properties = device.properties();
        [
            device.id().into(),
            properties.name.clone(),
            properties.units.to_string(),
            BinaryBytes(properties.total_memory as u64).to_string(),
            properties.compute_capability.map_or("-".into(), |(major, minor)| format!("sm_{major}{minor}")),
            properties.driver_version.clone(),
        ]
    }));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let lines = rows.iter().map(|row| {
        let cells: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
        cells.join("  ").trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn to_json(device: &Device) -> Value {
    let properties = device.properties();
    let axes = |size: Dim3| [size.x, size.y, size.z];
    json!({
        "id": device.id(),
        "backend": device.backend().to_string(),
        "name": properties.name,
        "driver_version": properties.driver_version,
        "uuid": properties.uuid.map(|uuid| format!("{:032x}", u128::from_be_bytes(uuid))),
        "total_memory": properties.total_memory,
        "units": properties.units,
        "compute_capability": properties.compute_capability,
        "warp_size": properties.warp_size,
        "max_grid": axes(properties.max_grid),
        "max_block": axes(properties.max_block),
        "max_threads_per_block": properties.max_threads_per_block,
        "max_shared_memory": properties.max_shared_memory,
        "max_cluster_size": properties.max_cluster_size,
        "max_argument_bytes": properties.max_argument_bytes,
        "cooperative_launch": properties.cooperative_launch,
        "managed_memory": properties.managed_memory,
        "mapped_host_memory": properties.mapped_host_memory,
        "partition_granularity": properties.partition_granularity,
    })
}
