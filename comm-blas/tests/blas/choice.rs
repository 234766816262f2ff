//! Which library a context takes, and how many threads.

use unicomm::blas::{Backend, Context, Place};
use unicomm::{BlasChoice, Config, Error, Result};

use crate::support::{On, config};

fn backend(config: Config) -> Result<Backend> {
    Ok(config.threads(1, |team| Ok(Context::new(&team)?.library().backend))?[0])
}

#[test]
fn an_installed_library_comes_before_the_built_in_one() -> Result<()> {
    assert_eq!(backend(Config::new().blas(BlasChoice::Rust))?, Backend::Rust);
    if std::env::var_os("UNICOMM_TEST_BLAS").is_none() && config(On::Library).is_some() {
        assert_eq!(backend(Config::new())?, Backend::OpenBlas);
        let wrong = backend(Config::new().blas(BlasChoice::Mkl).libblas("libopenblas.so.0"));
        assert!(wrong.unwrap_err().to_string().contains("it lacks MKL_Get_Version_String"));
    }
    Ok(())
}

#[test]
fn a_library_that_was_asked_for_has_no_fallback() {
    let named = |name: &str| Config::new().libblas(name);
    for (config, words) in [
        (named("/nowhere/libblas.so"), "/nowhere/libblas.so: cannot open"),
        (named("libm.so.6"), "it lacks cblas_dgemm"),
        (named("/").blas(BlasChoice::Blis), "/libblis.so.4"),
    ] {
        let outcome = backend(config);
        assert!(
            matches!(&outcome, Err(Error::Library { detail, .. }) if detail.contains(words)),
            "{outcome:?}"
        );
    }
    assert!(matches!(backend(named("libopenblas.so.0").blas(BlasChoice::Rust)), Err(Error::Setting { .. })));
}

#[test]
fn the_cores_are_shared_out_among_the_ranks() -> Result<()> {
    let cores = std::thread::available_parallelism().unwrap().get();
    let is_users = ["OMP", "OPENBLAS", "MKL", "BLIS"]
        .iter()
        .any(|of| std::env::var_os(format!("{of}_NUM_THREADS")).is_some());
    for on in [On::Rust, On::Library].into_iter().filter(|&on| on == On::Rust || !is_users) {
        let Some(config) = config(on) else { continue };
        for (ranks, asked, expected) in
            [(2, None, cores / 2), (3, None, cores / 3), (2, Some(cores.min(2)), cores.min(2))]
        {
            config.clone().blas_threads(asked).processes(ranks, |team| {
                let context = Context::new(&team)?;
                // A library may have a limit of its own, and MKL counts only whole cores.
                let is_right = |found: Option<usize>| {
                    found.is_none_or(|found| {
                        found == expected.max(1) || (1..expected).contains(&found) && cores > 2
                    })
                };
                assert!(
                    is_right(context.threads()),
                    "{:?} of {cores} for each of {ranks}",
                    context.threads()
                );
                assert_eq!(context.threads().is_none(), context.library().backend == Backend::Cblas);
                // A thread without a team inherits the share.
                let other = std::thread::spawn(|| Context::new(Place::Host)).join().unwrap()?;
                assert!(other.library() != context.library() || is_right(other.threads()));
                team.finalize()
            })?;
        }
    }
    Ok(())
}

#[test]
fn the_log_names_each_context_and_what_destroyed_it() -> Result<()> {
    const THIS: &str = "choice::the_log_names_each_context_and_what_destroyed_it";
    if std::env::args().any(|argument| argument == THIS) && std::env::var_os("UNICOMM_BLAS_LOG").is_some() {
        let _contexts = (Context::new(Place::Host).map(drop), Context::new(Place::Host)?);
        return unicomm::blas::shutdown().map(drop);
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let output = again.args(["--exact", THIS]).env("UNICOMM_BLAS_LOG", "on").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    let expected = [("new", 1), ("drop", 0), ("new", 1), ("shutdown", 0)];
    assert_eq!(log.lines().count(), expected.len(), "{log}");
    for (line, (event, alive)) in log.lines().zip(expected) {
        let parts = [format!("BLAS {event}: "), format!("made at {}", file!()), format!("; {alive} alive")];
        assert!(parts.iter().all(|part| line.contains(part)), "{log}");
    }
    Ok(())
}
