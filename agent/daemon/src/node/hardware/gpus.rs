//! Samples the GPUs' load, memory, temperature and errors through NVIDIA's NVML. Start at `sample`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{EventSet, Nvml};
use tokio::sync::watch;
use zwerm_core::cluster::{Gpu, Gpus, push_bounded};

use super::INTERVAL;

/// After this many intervals, NVML is opened again: if it failed, or if the node is drained.
const RETRY_INTERVALS: usize = 30;
/// How long a GPU is still reported as throttled after it last was.
const THROTTLE_MEMORY: Duration = Duration::from_secs(60);
/// How long an error code of the driver stays in the readings.
const XID_MEMORY: Duration = Duration::from_secs(3_600);
const MAX_XIDS: usize = 8;
const MAX_GPUS: u32 = 64;

/// What is remembered of one GPU between readings. An *Xid* is an error code of NVIDIA's driver.
#[derive(Default)]
struct GpuHistory {
    name: String,
    uuid: Option<String>,
    throttled: Option<(&'static str, Instant)>,
    xids: VecDeque<(u64, Instant)>,
}

/// Reports readings of the GPUs, and never returns.
///
/// A GPU cannot be reset while a process has NVML open. So on a drained node, NVML is opened only
/// briefly, once in [`RETRY_INTERVALS`].
pub fn sample(drained: &watch::Receiver<bool>, report: &dyn Fn(Option<Gpus>)) {
    let mut histories = Vec::new();
    loop {
        let is_drained = || *drained.borrow();
        let read = Nvml::init().and_then(|nvml| watch(&nvml, &mut histories, &is_drained, report));
        let last = match read {
            Ok(last) => last,
            Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded) => Gpus::default(),
            Err(error) => Gpus {
                trouble: Some(error.to_string()),
                ..Gpus::default()
            },
        };
        let was_drained = last.driver.is_some() || is_drained();
        for _ in 0..RETRY_INTERVALS {
            report(Some(last.clone()));
            std::thread::sleep(INTERVAL);
            if was_drained && !is_drained() {
                // The node was resumed, so the operator has dealt with these errors.
                for history in &mut histories {
                    history.xids.clear();
                }
                break;
            }
        }
    }
}

/// Reports a reading at each interval. Returns the last one when the node is drained, or if the
/// driver has no GPU.
fn watch(
    nvml: &Nvml,
    histories: &mut Vec<GpuHistory>,
    is_drained: &dyn Fn() -> bool,
    report: &dyn Fn(Option<Gpus>),
) -> Result<Gpus, NvmlError> {
    let driver = nvml.sys_driver_version()?;
    let count = nvml
        .device_count()?
        .min(MAX_GPUS)
        .max(histories.len() as u32);
    if count == 0 {
        return Ok(Gpus::default());
    }
    histories.resize_with(count as usize, GpuHistory::default);
    let listen = |index| {
        let device = nvml.device_by_index(index).ok()?;
        let set = nvml.create_event_set();
        (device.register_events(EventTypes::CRITICAL_XID_ERROR, set.ok()?)).ok()
    };
    let events: Vec<_> = (0..count).map(listen).collect();
    loop {
        let read = |((history, events), index): ((&mut GpuHistory, &Option<EventSet>), u32)| {
            if let Some(events) = events {
                history.take_xids(events);
            }
            history.read(nvml, index)
        };
        let reading = Gpus {
            driver: Some(driver.clone()),
            devices: histories
                .iter_mut()
                .zip(&events)
                .zip(0..)
                .map(read)
                .collect(),
            ..Gpus::default()
        };
        if is_drained() {
            return Ok(reading);
        }
        report(Some(reading));
        std::thread::sleep(INTERVAL);
    }
}

impl GpuHistory {
    fn take_xids(&mut self, events: &EventSet) {
        for event in std::iter::from_fn(|| events.wait(0).ok()).take(256) {
            if let Some(XidError::Value(code)) = event.event_data {
                self.xids.retain(|(earlier, _)| *earlier != code);
                push_bounded(&mut self.xids, (code, Instant::now()), MAX_XIDS);
            }
        }
        self.xids.retain(|(_, at)| at.elapsed() < XID_MEMORY);
    }

    /// Takes one reading of a GPU. A GPU that cannot be read keeps its last name and UUID.
    fn read(&mut self, nvml: &Nvml, index: u32) -> Gpu {
        let mut gpu = Gpu {
            index,
            uuid: self.uuid.clone(),
            name: self.name.clone(),
            xids: self.xids.iter().map(|(code, _)| *code).collect(),
            ..Gpu::default()
        };
        let device = match nvml.device_by_index(index) {
            Ok(device) => device,
            // A container may be kept from some of the machine's GPUs.
            Err(NvmlError::NoPermission) => return gpu,
            Err(_) => return Gpu { lost: true, ..gpu },
        };
        let memory = device.memory_info();
        gpu.lost = matches!(memory, Err(NvmlError::GpuLost));
        (gpu.memory_used, gpu.memory_total) = memory.ok().map(|m| (m.used, m.total)).unzip();
        if let Ok(name) = device.name() {
            gpu.name = name.clone();
            self.name = name;
        }
        if let Ok(uuid) = device.uuid() {
            gpu.uuid = Some(uuid.clone());
            self.uuid = Some(uuid);
        }
        gpu.load_percent = device.utilization_rates().ok().map(|rates| rates.gpu);
        gpu.celsius = device.temperature(TemperatureSensor::Gpu).ok();
        let watts = |milliwatts: u32| milliwatts / 1_000;
        gpu.watts = device.power_usage().ok().map(watts);
        gpu.watts_limit = device.enforced_power_limit().ok().map(watts);
        let errors = |kind| device.total_ecc_errors(kind, EccCounter::Volatile).ok();
        gpu.ecc_corrected = errors(MemoryError::Corrected);
        gpu.ecc_uncorrected = errors(MemoryError::Uncorrected);
        let cause = device.current_throttle_reasons().ok().and_then(throttling);
        self.throttled = cause.map(|c| (c, Instant::now())).or(self.throttled);
        let lately = (self.throttled).filter(|(_, at)| at.elapsed() < THROTTLE_MEMORY);
        gpu.throttled = lately.map(|(cause, _)| cause.to_owned());
        gpu
    }
}

/// Why the GPU is slowed, in words. Idling and the power cap are how a healthy card runs, and are
/// left out.
fn throttling(reasons: ThrottleReasons) -> Option<&'static str> {
    let heat = ThrottleReasons::HW_THERMAL_SLOWDOWN | ThrottleReasons::SW_THERMAL_SLOWDOWN;
    let causes = [
        (heat, "heat"),
        (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "its power supply"),
        (ThrottleReasons::HW_SLOWDOWN, "heat or its power supply"),
    ];
    let found = causes.into_iter().find(|(bit, _)| reasons.intersects(*bit));
    found.map(|(_, cause)| cause)
}
