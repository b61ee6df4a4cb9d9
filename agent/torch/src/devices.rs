//! Which devices libtorch can use, and why it cannot use a GPU that is there.
//!
//! A process that computes sees one GPU only. It then leaves no context on another, reads the right
//! one's free memory, and is not brought down by another's fault.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libloading::Library;
use tch::{Kind, Tensor};
use zwerm_core::training::Devices;
use zwerm_local::memory;
use zwerm_proto::{Failure, FailureKind};

use crate::cuda::attention;
use crate::cuda::driver::{Driver, Gpu};
use crate::recovery;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const ORDER: &str = "CUDA_DEVICE_ORDER";
/// Set by a process that starts itself again to see one GPU only.
const NARROWED: &str = "ZWERM_TORCH_NARROWED";
/// Less than the agent waits for the whole survey.
const PROBE_LIMIT: Duration = Duration::from_secs(90);

pub enum Device {
    Cpu,
    Gpu(Gpu),
}

/// Makes CUDA number GPUs as `nvidia-smi` does, rather than the fastest first.
///
/// # Safety
///
/// No other thread may be running.
pub unsafe fn number_by_bus() {
    if env::var_os(ORDER).is_none() {
        // SAFETY: nobody else reads the environment now.
        unsafe { env::set_var(ORDER, "PCI_BUS_ID") };
    }
}

/// Tries each GPU in a process of its own.
pub fn survey() -> Devices {
    let mut devices = Devices::default();
    let mut troubles = Vec::new();
    let gpus = gpus().unwrap_or_else(|error| {
        troubles.push(format!("{error:#}"));
        Vec::new()
    });
    let deadline = Instant::now() + PROBE_LIMIT;
    let start = |gpu: &Gpu| {
        let (sender, outcome) = sync_channel(1);
        let uuid = gpu.uuid.clone();
        thread::spawn(move || sender.send(probe(&uuid)));
        outcome
    };
    let outcomes: Vec<_> = gpus.iter().map(start).collect();
    for (index, (gpu, outcome)) in gpus.into_iter().zip(outcomes).enumerate() {
        let name = format!("cuda:{index}");
        let outcome = outcome.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        match outcome.unwrap_or_else(|_| Err(anyhow!("it hangs"))) {
            Ok(()) => devices.usable.push(name.clone()),
            Err(error) => troubles.push(format!("{name} ({}, {}): {error}", gpu.model, gpu.uuid)),
        }
        devices.uuids.insert(name, gpu.uuid);
    }
    if devices.usable.is_empty() {
        devices.usable.push("cpu".to_owned());
    }
    devices.trouble = (!troubles.is_empty()).then(|| troubles.join("; "));
    devices
}

fn probe(uuid: &str) -> Result<()> {
    let ran = Command::new(env::current_exe()?)
        .args(["probe", "--device", uuid])
        .stdin(Stdio::null())
        .output()?;
    if ran.status.success() {
        return Ok(());
    }
    match String::from_utf8_lossy(&ran.stdout).trim() {
        "" => bail!("trying it ended with {}", ran.status),
        cause => bail!("{cause}"),
    }
}

impl Device {
    /// `name` is `cpu`, `cuda:N` or a GPU's UUID. The process may start anew, so this comes first.
    pub fn open(name: &str) -> Result<Self, Failure> {
        Self::try_open(name)
            .map_err(|error| FailureKind::Usage.because(format!("cannot use {name}: {error:#}")))
    }

    pub fn try_open(name: &str) -> Result<Self> {
        if name == "cpu" {
            return Ok(Self::Cpu);
        }
        let index: Option<usize> = name.strip_prefix("cuda:").and_then(|n| n.parse().ok());
        ensure!(
            index.is_some() || name.starts_with("GPU-"),
            "a device is cpu or cuda:N"
        );
        let mut gpus = gpus()?;
        let index = match env::var_os(NARROWED) {
            Some(_) => Some(0),
            None => index.or_else(|| gpus.iter().position(|gpu| gpu.uuid == name)),
        };
        let index = index.filter(|&index| index < gpus.len());
        let gpu = gpus.remove(index.context("this machine has no such GPU")?);
        if !gpus.is_empty() && env::var_os(NARROWED).is_none() {
            let mut again = Command::new(env::current_exe()?);
            again.args(env::args_os().skip(1));
            bail!(again.env(VISIBLE, &gpu.uuid).env(NARROWED, "1").exec());
        }
        load_back_end()?;
        attention::disable_cudnn();
        let device = Self::Gpu(gpu);
        // A card that libtorch has no code for fails at its first kernel, and a full one earlier.
        let ones = || Tensor::ones([8, 8], (Kind::Float, device.torch()));
        recovery::catch(|| ones().matmul(&ones()).double_value(&[0, 0]))?;
        Ok(device)
    }

    pub fn torch(&self) -> tch::Device {
        match self {
            Self::Cpu => tch::Device::Cpu,
            Self::Gpu(_) => tch::Device::Cuda(0),
        }
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Cpu => None,
            Self::Gpu(gpu) => Some(gpu),
        }
    }

    /// In bytes. It must be called on the thread that opened the device.
    pub fn free_memory(&self) -> Result<u64> {
        match Driver::get().filter(|_| self.gpu().is_some()) {
            Some(driver) => driver
                .free_memory()
                .context("its free memory cannot be read"),
            None => Ok(memory::free()),
        }
    }

    /// Takes that much of a GPU for this process: libtorch's allocator keeps what is freed, and
    /// carves later tensors from it. Main memory is the agent's to count.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        if self.gpu().is_some() {
            let allocate = || drop(Tensor::empty([bytes as i64], (Kind::Uint8, self.torch())));
            recovery::catch(allocate).context("its memory cannot be reserved")?;
        }
        Ok(())
    }
}

/// An error means that one is there, and does not work.
fn gpus() -> Result<Vec<Gpu>> {
    let Some(driver) = Driver::get() else {
        ensure!(
            !has_nvidia_card(),
            "NVIDIA's driver is not installed (there is no libcuda.so.1)"
        );
        return Ok(Vec::new());
    };
    let gpus = driver.gpus()?;
    ensure!(
        !gpus.is_empty() || env::var_os(VISIBLE).is_some() || !has_nvidia_card(),
        "its driver finds no GPU, though there is one on the bus"
    );
    Ok(gpus)
}

/// The linker drops this library, since nothing names it: it registers itself when loaded.
fn load_back_end() -> Result<()> {
    // SAFETY: it is the CUDA half of the libtorch that this program is linked to.
    let back_end = unsafe { Library::new("libtorch_cuda.so") }.map_err(|error| {
        let cause = Failure::from_chain(&error);
        anyhow!("this libtorch lacks its CUDA parts ({cause}): run `zwermd fetch-libtorch` on this machine")
    })?;
    std::mem::forget(back_end);
    Ok(())
}

/// A display or 3D controller of NVIDIA's, on the PCI bus.
fn has_nvidia_card() -> bool {
    let devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten();
    devices.flatten().any(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
    })
}
