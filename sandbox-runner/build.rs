//! Packs the relocations of a release build. Each runner process reads all of them when it starts, and unpacked they
//! take 580 kB of its resident memory.

use std::env;
use std::process::Command;

/// The first glibc whose static start-up code applies packed relocations. With an earlier one, the runner would crash.
const MIN_GLIBC_MINOR_VERSION: u32 = 36;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let get_variable = |name| env::var(name).expect("Cargo sets this variable for build scripts");
    // With a custom linker, as in a cross build, `cc` does not show which glibc is linked.
    let has_default_linker =
        env::var_os("RUSTC_LINKER").is_none() && !get_variable("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if get_variable("PROFILE") == "release"
        && get_variable("TARGET").ends_with("linux-gnu")
        && has_default_linker
        && detect_glibc_minor_version().is_some_and(|minor_version| minor_version >= MIN_GLIBC_MINOR_VERSION)
    {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}

/// Returns the version of the glibc that `cc` links with.
fn detect_glibc_minor_version() -> Option<u32> {
    let output = Command::new("cc").args(["-E", "-dM", "-include", "features.h", "-xc", "/dev/null"]).output().ok()?;
    let macros = String::from_utf8_lossy(&output.stdout);
    macros.lines().find_map(|line| line.strip_prefix("#define __GLIBC_MINOR__ ")?.parse().ok())
}
