//! Runs the scripts in bash. The cluster tests cover what needs a read-only root file system or another user.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use tempfile::TempDir;

use super::*;

/// A directory that does not exist and that not even root can create, as on a read-only file system.
const READ_ONLY_DIRECTORY: &str = "/proc/sys/kernel/packages";

/// A directory with the image's `/workspace`, home directory and `/etc`, and a session's volume.
struct Fixture(TempDir);

impl Fixture {
    fn new(files: &[(&str, &str)]) -> Self {
        let fixture = Self(tempfile::tempdir().unwrap());
        for directory in ["volume/workspace", "volume/home", "volume/seed", "image/workspace"] {
            fs::create_dir_all(fixture.get_path(directory)).unwrap();
        }
        // Without a file here, the seed script would look for a home directory on this machine.
        fixture.write_files(&[("image/home/.bashrc", "settings")]);
        fixture.write_files(files);
        fixture
    }

    fn get_path(&self, relative_path: &str) -> PathBuf {
        self.0.path().join(relative_path)
    }

    fn write_files(&self, files: &[(&str, &str)]) {
        for (relative_path, content) in files {
            let path = self.get_path(relative_path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    }

    fn read_file(&self, relative_path: &str) -> String {
        fs::read_to_string(self.get_path(relative_path)).unwrap()
    }

    fn list_names(&self, relative_path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.get_path(relative_path)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn build_bash_command(&self, script: &str) -> Command {
        let mut command = Command::new("/bin/bash");
        command.args(["--noprofile", "--norc", "-c", script, "test"]).env_clear().current_dir(self.0.path());
        command.env("PATH", format!("{}:/usr/bin:/bin", self.get_path("image/bin").display()));
        command
    }

    fn run_seed(&self, preamble: &str, mode: &str) -> Output {
        let directories = ["volume", "image/workspace", "image/home"].map(|directory| self.get_path(directory));
        self.build_bash_command(&format!("{preamble}\n{}", build_seed_script(None)))
            .args(directories)
            .arg(mode)
            .output()
            .unwrap()
    }

    #[track_caller]
    fn seed_volume(&self) {
        let output = self.run_seed("", "copy");
        assert!(output.status.success(), "{output:?}");
    }

    /// Runs `command` in a shell that has the `variables` and has run the init script, and returns its output.
    fn run_in_shell(&self, variables: &[(&str, &str)], user_variable_names: &[&str], command: &str) -> String {
        let user_variables: Vec<_> =
            user_variable_names.iter().map(|&name| EnvVar { name: name.into(), ..Default::default() }).collect();
        let script = build_shell_init_script(Some(&user_variables)).replace(" /etc/", " image/etc/") + command;
        let mut command = self.build_bash_command(&script);
        let output = command.env("HOME", self.get_path("volume/home")).envs(variables.iter().copied()).output();
        let stdout = String::from_utf8(output.unwrap().stdout).unwrap();
        stdout.trim_end().replace(self.0.path().to_str().unwrap(), "")
    }
}

#[test]
fn a_new_volume_gets_the_files_of_the_image_once() {
    let fixture = Fixture::new(&[("image/workspace/.git/HEAD", "main")]);
    symlink("missing", fixture.get_path("image/workspace/-link")).unwrap();

    fixture.seed_volume();

    assert_eq!(fixture.list_names("volume/workspace"), ["-link", ".git"]);
    assert_eq!(fs::read_link(fixture.get_path("volume/workspace/-link")).unwrap(), Path::new("missing"));
    assert_eq!(fixture.read_file("volume/home/.bashrc"), "settings");
    fs::remove_file(fixture.get_path("volume/home/.bashrc")).unwrap();
    fixture.seed_volume();
    assert!(fixture.list_names("volume/home").is_empty());
}

#[test]
fn a_directory_with_files_of_the_agent_is_left_unchanged() {
    let fixture = Fixture::new(&[
        ("image/workspace/a", "image"),
        ("image/workspace/b", "image"),
        ("volume/workspace/a", "agent"),
    ]);

    fixture.seed_volume();

    assert_eq!(fixture.list_names("volume/workspace"), ["a"]);
    assert_eq!(fixture.read_file("volume/workspace/a"), "agent");
}

#[test]
fn an_interrupted_copy_is_repeated_and_an_interrupted_move_overwrites_nothing() {
    let fixture = Fixture::new(&[
        ("image/workspace/a", "complete"),
        ("volume/workspace/.sandbox-seed-partial/a", "compl"),
        ("volume/home/.sandbox-seed/a", "image"),
        ("volume/home/.sandbox-seed/b", "image"),
        ("volume/home/a", "agent"),
    ]);

    fixture.seed_volume();

    assert_eq!(fixture.list_names("volume/workspace"), ["a"]);
    assert_eq!(fixture.read_file("volume/workspace/a"), "complete");
    assert_eq!(fixture.list_names("volume/home"), ["a", "b"]);
    assert_eq!(fixture.read_file("volume/home/a"), "agent");
}

#[test]
fn an_interrupted_copy_is_removed_when_copying_is_turned_off() {
    let fixture = Fixture::new(&[("image/workspace/a", "complete"), ("volume/workspace/.sandbox-seed-partial/a", "c")]);

    assert!(fixture.run_seed("", "skip").status.success());

    assert!(fixture.list_names("volume/workspace").is_empty());
}

#[test]
fn a_failed_copy_leaves_no_file_and_names_the_settings_that_help() {
    let fixture = Fixture::new(&[("image/workspace/a", "image")]);
    let full_volume = r#"cp() { command cp "$@"; echo "cp: error writing 'b': No space left on device" >&2; false; }"#;

    let output = fixture.run_seed(full_volume, "copy");

    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("increase spec.workspace.size"));
    assert!(fixture.list_names("volume/workspace").is_empty());
    assert!(fixture.run_seed(full_volume, "skip").status.success());
}

#[test]
fn a_shell_gets_the_functions_and_variables_of_profile_scripts_that_need_an_interactive_shell() {
    let fixture = Fixture::new(&[
        ("image/etc/profile.d/tool.sh", "set -e; false; echo banner; declare -a ITEMS=(a 'b c'); COUNT=$#"),
        ("volume/home/.profile", "export ORDER=profile; . ~/.bashrc"),
        ("volume/home/.bashrc", "[[ $- == *i* && $PS1 ]] || return\nORDER+=,bashrc; tool() { echo \"${ITEMS[1]}\"; }"),
    ]);
    let output = fixture.run_in_shell(&[], &[], "tool; printenv ORDER; echo $COUNT; [[ $- != *[ei]* ]] && echo end");
    assert_eq!(output, "b c\nprofile,bashrc\n0\nend");
}

#[test]
fn a_profile_script_overrides_neither_a_variable_of_the_user_nor_the_path_of_the_image() {
    let fixture = Fixture::new(&[("volume/home/.bashrc", "export A=profile B=profile PATH=/opt/tool:/usr/bin")]);
    let variables = [("A", "user"), ("B", "image")];
    for (user_variable_names, expected) in [
        (&["A"][..], "user profile /volume/home/.local/bin:/opt/tool:/image/bin:/usr/bin:/bin"),
        (&["PATH", "it's"][..], "profile profile /image/bin:/usr/bin:/bin"),
    ] {
        assert_eq!(fixture.run_in_shell(&variables, user_variable_names, "echo $A $B $PATH"), expected);
    }
}

#[test]
fn a_profile_script_that_exits_is_reported_and_the_shell_continues() {
    let fixture = Fixture::new(&[("volume/home/.bashrc", "exit")]);
    let output = fixture.run_in_shell(&[], &[], "echo continued");
    assert!(output.starts_with("[The profile scripts exited") && output.ends_with(".bashrc]\ncontinued"), "{output}");
}

#[test]
fn only_a_read_only_package_directory_that_the_user_did_not_choose_moves_to_the_home_directory() {
    let fixture = Fixture::new(&[]);
    let writable_directory = fixture.get_path("cache/pip");
    let variables = [
        ("CARGO_HOME", READ_ONLY_DIRECTORY),
        ("NPM_CONFIG_PREFIX", READ_ONLY_DIRECTORY),
        ("GOPATH", READ_ONLY_DIRECTORY),
        ("PIP_CACHE_DIR", writable_directory.to_str().unwrap()),
    ];
    let command = "printenv CARGO_HOME NPM_CONFIG_PREFIX GOPATH PIP_CACHE_DIR; echo $PATH ${GEM_HOME-unset}";
    let expected = [
        "/volume/home/.cargo",
        "/volume/home/.local",
        READ_ONLY_DIRECTORY,
        "/cache/pip",
        "/volume/home/.local/bin:/volume/home/.cargo/bin:/image/bin:/usr/bin:/bin unset",
    ];
    assert_eq!(Vec::from_iter(fixture.run_in_shell(&variables, &["GOPATH"], command).lines()), expected);
}
