//! Process-wide setup that must happen before a second thread starts.

use std::ffi::OsString;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::{env, io};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

const ENVIRONMENT_KEY_FLAG: &[u8] = b"--environment-key";

/// Pairs of name and value.
pub type EnvironmentVariables = Vec<(OsString, OsString)>;

/// Restricts host lookups to `/etc/hosts` and DNS. A statically linked glibc would otherwise load the image's name
/// service (NSS) modules, which can crash it.
#[allow(unsafe_code)]
pub fn disable_nss_modules() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both arguments are static C strings, and no other thread exists that could be resolving a name.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// Returns a path to this program that stays valid after an upgrade has replaced its file. Without `/proc`, it falls
/// back to the first command-line argument.
pub fn get_current_executable() -> PathBuf {
    let proc_path = PathBuf::from("/proc/self/exe");
    match env::args_os().next() {
        Some(program_name) if !proc_path.exists() => program_name.into(),
        _ => proc_path,
    }
}

/// Hides credentials from the tools, which may run as the same user. It overwrites them in the command line and the
/// environment that `/proc` shows, and makes the process non-dumpable, which protects its memory.
///
/// Returns the overwritten variables with their original values, for a child process that must inherit them.
pub fn hide_credentials() -> EnvironmentVariables {
    let hidden_variables = env::vars_os().filter(|(name, _)| is_credential_variable(name.as_bytes())).collect();
    // If this fails, either no `/proc` exposes the credentials or being non-dumpable is the only protection left.
    let _ = overwrite_credentials();
    if let Err(error) = set_dumpable_behavior(DumpableBehavior::NotDumpable) {
        eprintln!("cannot make the process non-dumpable: {error}");
    }
    hidden_variables
}

fn is_credential_variable(name: &[u8]) -> bool {
    let suffixes: [&[u8]; 4] = [b"_KEY", b"_SECRET", b"_TOKEN", b"_HEADERS"];
    name.starts_with(b"ANTHROPIC_") && suffixes.iter().any(|suffix| name.ends_with(suffix))
}

fn overwrite_credentials() -> io::Result<()> {
    // In proc_pid_stat(5), fields 48 to 51 are the address ranges of the arguments and the environment. Field 2 is the
    // program's name in parentheses, which may contain spaces, so counting starts after it, at field 3.
    let stat = String::from_utf8_lossy_owned(fs::read("/proc/self/stat")?);
    let fields = stat.rsplit(") ").next().unwrap_or_default().split_ascii_whitespace();
    let addresses: Vec<u64> = fields.skip(48 - 3).take(4).flat_map(str::parse).collect();
    let [args_start, args_end, env_start, env_end] = addresses[..] else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let process_memory = File::options().read(true).write(true).open("/proc/self/mem")?;
    let rewrite_range = |range: Range<u64>, mask: fn(&mut [u8])| {
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        process_memory.read_exact_at(&mut bytes, range.start)?;
        mask(&mut bytes);
        process_memory.write_all_at(&bytes, range.start)
    };
    rewrite_range(args_start..args_end, mask_key_argument)?;
    rewrite_range(env_start..env_end, mask_credential_variables)
}

/// Masks the key in both `--environment-key KEY` and `--environment-key=KEY`. `arguments` is NUL-separated.
fn mask_key_argument(arguments: &mut [u8]) {
    let mut follows_key_flag = false;
    for argument in arguments.split_mut(|&byte| byte == 0) {
        if follows_key_flag {
            argument.fill(b'*');
        }
        mask_value_if(argument, |name| name == ENVIRONMENT_KEY_FLAG);
        follows_key_flag = argument == ENVIRONMENT_KEY_FLAG;
    }
}

/// `variables` is NUL-separated.
fn mask_credential_variables(variables: &mut [u8]) {
    for variable in variables.split_mut(|&byte| byte == 0) {
        mask_value_if(variable, is_credential_variable);
    }
}

/// Masks the value of `name=value` if `is_secret(name)`.
fn mask_value_if(name_and_value: &mut [u8], is_secret: fn(&[u8]) -> bool) {
    if let Some(equals_index) = name_and_value.iter().position(|&byte| byte == b'=')
        && is_secret(&name_and_value[..equals_index])
    {
        name_and_value[equals_index + 1..].fill(b'*');
    }
}
