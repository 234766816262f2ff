//! Searches in made-up installations, and in the real wheels where `cargo xtask gpu-check` names them.
//!
//! A search depends on the environment and on what is loaded, so each is made in a process of its own.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use super::*;

/// No machine has it, so only what a test lays out can be found.
static MADE_UP: CudaLibrary = CudaLibrary {
    wanted: Wanted {
        name: "cuMadeUp",
        setting: "UNICOMM_LIBMADEUP",
        sonames: &["libmadeup.so.13", "libmadeup.so.12"],
        bare_name: "libmadeup.so",
        required: &[c"made_up"],
        elsewhere: Vec::new,
    },
    sibling: Some("libmadeup-parts.so"),
};

/// The variable that makes a test's process a search: the library's name and the driver's version.
const REQUEST: &str = "XTASK_SEARCH";
const CHOICE: &str = "XTASK_SEARCH_CHOICE";

/// A folder of installations, and the environment of the next search.
struct Machine {
    root: tempfile::TempDir,
    variables: Vec<(&'static str, OsString)>,
}

impl Machine {
    /// In a process that [`search`](Self::search) has started, this makes the search and gives `None`.
    fn new() -> Option<Self> {
        let Ok(request) = env::var(REQUEST) else {
            return Some(Self { root: tempfile::tempdir().unwrap(), variables: Vec::new() });
        };
        let (name, driver) = request.split_once(' ').unwrap();
        let library =
            [&MADE_UP, &CUBLAS, &NVRTC, &NCCL].into_iter().find(|it| it.wanted.name == name).unwrap();
        let (choice, support) = (env::var_os(CHOICE), CudaSupport::new(driver, ["sm_90"].into_iter()));
        match library.search(choice.as_deref().map(Path::new), support).require("a test needs it") {
            Ok(found) => eprint!("{}", found.path().display()),
            Err(error) => eprint!("{error}"),
        }
        #[cfg(feature = "cuda")]
        if name == "NVRTC"
            && let Ok(compiler) = crate::compile::Compiler::nvrtc(None, support)
        {
            assert!(compiler.compile("sm_90", "#include \"unicomm.h\"").unwrap().starts_with(b"\x7fELF"));
        }
        None
    }

    /// Likewise, for a test that builds libraries and starts Python.
    fn with_tools() -> Option<Self> {
        let machine = Self::new()?;
        if ["cc", "python3"].iter().all(|tool| Command::new(tool).arg("--version").output().is_ok()) {
            return Some(machine);
        }
        assert!(env::var_os("UNICOMM_TEST_NO_SKIP").is_none(), "this test needs cc and python3");
        _ = writeln!(std::io::stderr(), "skipped: it needs cc and python3");
        None
    }

    fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(inside)
    }

    fn set(&mut self, name: &'static str, inside: impl AsRef<Path>) {
        self.variables.push((name, self.path(inside).into()));
    }

    fn compile(&self, library: &Path, source: &str, more: &[&OsStr]) {
        fs::create_dir_all(library.parent().unwrap()).unwrap();
        fs::write(self.path("source.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o"]).arg(library).arg(self.path("source.c")).args(more);
        assert!(cc.status().unwrap().success());
    }

    /// Makes a copy that cannot load without its sibling, and does not say where that is. Gives its path.
    fn install(&self, folder: impl AsRef<Path>, major: u32) -> String {
        let names = [format!("libmadeup-parts.so.{major}.4"), format!("libmadeup.so.{major}")];
        let [sibling, library] = names.each_ref().map(|name| self.path(&folder).join(name));
        let sonames = names.map(|name| OsString::from(format!("-Wl,-soname,{name}")));
        self.compile(&sibling, "int part(void) { return 1; }", &[&sonames[0]]);
        let source = "int part(void); int made_up(void) { return part(); }";
        self.compile(&library, source, &[&sonames[1], sibling.as_ref()]);
        library.display().to_string()
    }

    /// Makes a virtual environment, and gives its folder of packages.
    fn virtual_environment(&self, name: impl AsRef<Path>) -> PathBuf {
        let mut python = Command::new("python3");
        assert!(
            python.args(["-m", "venv", "--without-pip"]).arg(self.path(&name)).status().unwrap().success()
        );
        entries(&self.path(name).join("lib"), "python")[0].join("site-packages")
    }

    /// The path that a new process finds, or its error.
    fn search(&self, library: &str, driver: &str) -> String {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env_clear();
        again.env("PATH", "/nowhere").env("HOME", self.path("home")).current_dir(&self.root);
        let output = again.envs(self.variables.clone()).env(REQUEST, format!("{library} {driver}")).output();
        let output = output.unwrap();
        let text = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "{text}");
        text
    }

    fn found(&self, driver: &str) -> String {
        self.search(MADE_UP.wanted.name, driver)
    }
}

#[test]
fn each_place_is_found_and_comes_before_the_earlier_ones() {
    let Some(mut machine) = Machine::with_tools() else { return };
    let error = machine.found("13.0");
    let tried =
        ["already loaded", "libmadeup.so.13: cannot open", "packages of python3", "/usr/local/cuda: it"];
    assert!(tried.iter().all(|words| error.contains(words)), "{error}");

    let expected = machine.install("toolkit/targets/x86_64-linux/lib", 13);
    fs::create_dir(machine.path("toolkit/bin")).unwrap();
    fs::write(machine.path("toolkit/bin/nvcc"), "").unwrap();
    let packages = machine.virtual_environment("on path");
    symlink(machine.path("toolkit/bin/nvcc"), machine.path("on path/bin/nvcc")).unwrap();
    machine.set("PATH", "on path/bin");
    assert_eq!(machine.found("13.0"), expected);

    let expected = machine.install(packages.join("nvidia/madeup/lib"), 12);
    assert_eq!(machine.found("13.0"), expected);
    for (variable, root, folder) in [
        ("PYTHONPATH", "target", "nvidia/madeup/lib"),
        ("CONDA_PREFIX", "conda", "lib"),
        ("CONDA_PREFIX", "conda", "lib/python3.12/site-packages/nvidia/madeup/lib"),
        ("VIRTUAL_ENV", "venv", "lib/python3.13t/site-packages/nvidia/madeup/lib"),
        ("CUDA_PATH", "one", "lib64"),
        ("CUDA_HOME", "other", "lib64"),
        ("LD_LIBRARY_PATH", "loader", ""),
    ] {
        let expected = machine.install(Path::new(root).join(folder), 12);
        machine.set(variable, root);
        assert_eq!(machine.found("13.0"), expected, "{variable}");
    }
}

#[test]
fn the_users_own_packages_are_found_and_the_current_directory_is_not() {
    let Some(mut machine) = Machine::with_tools() else { return };
    let packages = machine.virtual_environment("venv");
    let version = packages.parent().unwrap().file_name().unwrap();
    let settings = machine.path("venv/pyvenv.cfg");
    fs::write(&settings, fs::read_to_string(&settings).unwrap().replace("= false", "= true")).unwrap();
    fs::write(packages.join("noise.pth"), "import sys; print('/a/start-up/hook', flush=True)\n").unwrap();
    machine.set("PATH", "venv/bin");
    machine.install("nvidia/cu13/lib", 13);
    machine.install("", 13);
    assert!(machine.found("13.0").contains("no usable cuMadeUp"));

    let folder = Path::new("home/.local/lib").join(version).join("site-packages/nvidia/cu13/lib");
    let expected = machine.install(folder, 13);
    assert_eq!(machine.found("13.0"), expected);
}

#[test]
fn the_interpreter_of_the_process_comes_before_the_loader() {
    let Some(mut machine) = Machine::with_tools() else { return };
    let on_loaders_path = machine.install("loader", 13);
    machine.set("LD_LIBRARY_PATH", "loader");
    let name = OsStr::from_bytes(b"caf\xc3\xa9 \xff");
    let expected = machine.install(machine.virtual_environment("venv").join("nvidia/cu13/lib"), 13);
    symlink("venv", machine.path(name)).unwrap();
    symlink("python3", machine.path("venv/bin/server")).unwrap();
    machine.set("LD_PRELOAD", "libpython.so");
    for (program, expected) in [("python3", expected), ("server", on_loaders_path)] {
        let path = format!("{}/caf\\xe9\" L\" \\xdcff/bin/{program}", machine.root.path().display());
        let source = format!("const void* Py_GetProgramFullPath(void) {{ return L\"{path}\"; }}");
        machine.compile(&machine.path("libpython.so"), &source, &[]);
        assert_eq!(machine.found("13.0"), expected);
    }
}

#[test]
fn a_copy_that_the_driver_cannot_run_is_passed_over() {
    let Some(mut machine) = Machine::with_tools() else { return };
    let new = machine.install("new/lib64", 13);
    symlink(&new, machine.path("new/lib64/libmadeup.so")).unwrap();
    machine.set("CUDA_HOME", "new");
    machine.set("LD_LIBRARY_PATH", "new/lib64");
    let error = machine.found("12.8");
    assert!(error.contains(&format!("{new}: it is for CUDA 13, and the driver runs up to 12")), "{error}");

    let wheels = Path::new("venv/lib/python3.12/site-packages/nvidia");
    let both = [machine.install(wheels.join("madeup/lib"), 12), machine.install(wheels.join("cu13/lib"), 13)];
    machine.set("VIRTUAL_ENV", "venv");
    assert_eq!(machine.found("12.8"), both[0]);
    machine.variables.drain(..2);
    assert_eq!([machine.found("12.8"), machine.found("13.0")], both);
}

#[test]
fn the_users_choice_gets_its_sibling_and_has_no_fallback() {
    let Some(mut machine) = Machine::with_tools() else { return };
    let both = [machine.install("chosen", 12), machine.install("chosen", 13)];
    machine.install("toolkit/lib64", 13);
    machine.set("CUDA_HOME", "toolkit");
    machine.set(CHOICE, "chosen");
    assert_eq!([machine.found("12.0"), machine.found("13.0")], both);
    machine.set(CHOICE, &both[0]);
    assert_eq!(machine.found("13.0"), both[0]);
    for absent in ["toolkit", "absent.so"] {
        machine.set(CHOICE, absent);
        assert!(machine.found("13.0").contains("Correct UNICOMM_LIBMADEUP"));
    }
}

#[test]
fn cuda_13_needs_a_gpu_from_sm_75_on() {
    let newest = |driver, gpus: &[&str]| CudaSupport::new(driver, gpus.iter().copied()).newest;
    assert_eq!(
        [newest("13.0", &["sm_70"]), newest("11.8", &["sm_70"]), newest("12.4", &["sm_90"])],
        [12, 11, 12]
    );
    assert_eq!([newest("13.0", &["sm_75"]), newest("13.1", &["sm_61", "sm_120"])], [13, 13]);
}

#[cfg(feature = "cuda")]
#[test]
fn the_real_wheels_and_toolkits_are_found() {
    use comm_test::bindings::named;

    let Some(mut machine) = Machine::with_tools() else { return };
    let [Some(old), Some(new)] = ["XTASK_WHEELS_12", "XTASK_WHEELS_13"].map(named) else { return };
    let library = env::var("XTASK_LIBRARY").unwrap();
    let assert_under = |found: String, root: &Path| {
        assert!(Path::new(&found).starts_with(root.canonicalize().unwrap()), "not under {root:?}: {found}");
    };
    let packages = machine.virtual_environment("venv");
    machine.set("PATH", "venv/bin");
    for (wheels, driver) in [(&old, "12.9"), (&new, "13.0")] {
        _ = fs::remove_dir_all(&packages);
        symlink(wheels, &packages).unwrap();
        assert_under(machine.search(&library, driver), wheels);
    }
    // An older driver passes over the environment's wheels, for those that come after them.
    machine.set("VIRTUAL_ENV", "venv");
    machine.set("PYTHONPATH", &old);
    assert_under(machine.search(&library, "13.0"), &new);
    assert_under(machine.search(&library, "12.9"), &old);

    for (variable, driver) in [("XTASK_TOOLKIT_12", "12.9"), ("XTASK_TOOLKIT_13", "13.1")] {
        if let Some(toolkit) = env::var_os(variable) {
            machine.set("CUDA_HOME", &toolkit);
            assert_under(machine.search(&library, driver), toolkit.as_ref());
        }
    }
}
