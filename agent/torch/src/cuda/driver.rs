//! Bindings to the CUDA driver API. Listing GPUs creates no CUDA context, so it takes none of their
//! memory.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::Library;

use super::call;

/// The unit of CUDA's version numbers, which are `1000 * major + 10 * minor`.
const MAJOR_VERSION: c_int = 1_000;
const CUDA_ERROR_NO_DEVICE: c_int = 100;
/// The attributes that give a GPU's compute capability.
const ATTRIBUTE_CAPABILITY_MAJOR: c_int = 75;
const ATTRIBUTE_CAPABILITY_MINOR: c_int = 76;

pub struct Driver(Library);

pub struct Gpu {
    pub uuid: String,
    pub model: String,
    /// The compute capability, such as 90 for 9.0.
    pub capability: c_int,
}

/// A compiled function on this process's GPU.
pub struct Kernel(*mut c_void);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Driver {
    /// Loads the driver on first use. Returns `None` if none is installed.
    pub fn get() -> Option<&'static Self> {
        static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| {
            // SAFETY: NVIDIA's driver library is made to be loaded this way.
            unsafe { Library::new("libcuda.so.1") }.ok().map(Driver)
        });
        DRIVER.as_ref()
    }

    /// Lists the GPUs that are visible to this process, in CUDA's order.
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        // SAFETY: here and below, these are the functions' types in the driver's API.
        let status = unsafe { call!(self.0, cuInit(0 => c_uint)) };
        let status = status.context("libcuda.so.1 is not a driver")?;
        if status == CUDA_ERROR_NO_DEVICE {
            return Ok(Vec::new());
        }
        self.check(status).context("its driver does not start")?;
        self.check_version()?;
        let mut count = 0;
        // SAFETY: as above.
        self.check(unsafe { call!(self.0, cuDeviceGetCount(&raw mut count => *mut c_int)) }?)?;
        (0..count).map(|index| self.gpu(index)).collect()
    }

    /// Returns the free bytes on the GPU of the thread's current context.
    pub fn free_memory(&self) -> Result<u64> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: as above.
        self.check(unsafe {
            call!(self.0, cuMemGetInfo_v2(&raw mut free => *mut usize, &raw mut total => *mut usize))
        }?)?;
        Ok(free as u64)
    }

    /// Loads a kernel into the thread's current context. The kernel is never unloaded.
    pub fn load(&self, cubin: &[u8], name: &CStr) -> Result<Kernel> {
        let mut module = null_mut();
        let mut function = null_mut();
        // SAFETY: as above. A cubin says how long it is.
        unsafe {
            self.check(call!(self.0, cuModuleLoadData(
                &raw mut module => *mut *mut c_void,
                cubin.as_ptr() => *const u8
            ))?)?;
            self.check(call!(self.0, cuModuleGetFunction(
                &raw mut function => *mut *mut c_void,
                module => *mut c_void,
                name.as_ptr() => *const c_char
            ))?)?;
        }
        Ok(Kernel(function))
    }

    /// Launches a kernel on the default stream, which is the one that libtorch uses.
    ///
    /// # Safety
    ///
    /// `arguments` point to values of the kernel's parameters' types, which keep it within bounds.
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        grid: [c_uint; 2],
        threads: c_uint,
        arguments: &[*const c_void],
    ) -> Result<()> {
        // SAFETY: as above, and as the caller has promised.
        self.check(unsafe {
            call!(self.0, cuLaunchKernel(
                kernel.0 => *mut c_void,
                grid[0] => c_uint, grid[1] => c_uint, 1 => c_uint,
                threads => c_uint, 1 => c_uint, 1 => c_uint,
                0 => c_uint,
                null_mut() => *mut c_void,
                arguments.as_ptr() => *const *const c_void,
                null() => *const c_void
            ))
        }?)
    }

    /// Fails if the driver's major version is older than that of libtorch's CUDA runtime.
    fn check_version(&self) -> Result<()> {
        let mut supported = 0;
        let mut needed = 0;
        // SAFETY: as above. libtorch links the CUDA runtime that it was built for.
        unsafe {
            call!(self.0, cuDriverGetVersion(&raw mut supported => *mut c_int))?;
            call!(Library::this(), cudaRuntimeGetVersion(&raw mut needed => *mut c_int))
                .context("this libtorch is built without CUDA")?;
        }
        ensure!(
            supported / MAJOR_VERSION >= needed / MAJOR_VERSION,
            "its driver is too old: it supports CUDA {}.{}, and this libtorch needs {}.0",
            supported / MAJOR_VERSION,
            supported % MAJOR_VERSION / 10,
            needed / MAJOR_VERSION
        );
        Ok(())
    }

    fn gpu(&self, index: c_int) -> Result<Gpu> {
        let mut device = 0;
        let mut uuid = [0u8; 16];
        let mut model = [0u8; 256];
        let mut capability = 0;
        // SAFETY: as above, and each buffer has the size that the call is told or assumes.
        unsafe {
            self.check(call!(self.0, cuDeviceGet(&raw mut device => *mut c_int, index => c_int))?)?;
            self.check(
                call!(self.0, cuDeviceGetUuid(uuid.as_mut_ptr() => *mut u8, device => c_int))?,
            )?;
            self.check(call!(self.0, cuDeviceGetName(
                model.as_mut_ptr() => *mut u8,
                model.len() as c_int => c_int,
                device => c_int
            ))?)?;
            for attribute in [ATTRIBUTE_CAPABILITY_MAJOR, ATTRIBUTE_CAPABILITY_MINOR] {
                let mut digit = 0;
                self.check(call!(self.0, cuDeviceGetAttribute(
                    &raw mut digit => *mut c_int,
                    attribute => c_int,
                    device => c_int
                ))?)?;
                capability = 10 * capability + digit;
            }
        }
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hex[range]);
        Ok(Gpu {
            uuid: format!("GPU-{}", groups.join("-")),
            model: CStr::from_bytes_until_nul(&model)?.to_string_lossy().into(),
            capability,
        })
    }

    /// Turns a driver status into an error with the driver's own description.
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: as above. The text that it gives is static, and ends in a zero.
        let cause = unsafe {
            call!(self.0, cuGetErrorString(status => c_int, &raw mut text => *mut *const c_char))?;
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        };
        bail!("{} (CUDA error {status})", cause.unwrap_or_default())
    }
}
