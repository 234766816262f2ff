//! `init` and `Config`.

use std::time::Duration;

use unicomm::{Config, Error};

use crate::again::{is_again, print_sum, start};

#[test]
fn the_variable_chooses_the_number_of_ranks() {
    if is_again() {
        return unicomm::init().and_then(print_sum).unwrap();
    }
    for (ranks, sum, count) in [("", "sum=1;", 1), ("1", "sum=1;", 1), (" 4 ", "sum=10;", 4)] {
        start(&[("UNICOMM_RANKS", ranks)]).finish().check(0, &[(sum, count), ("unicomm:", 0)]);
    }
    start(&[("UNICOMM_RANKS", "0")]).finish().check(101, &[("UNICOMM_RANKS: found \"0\"", 1)]);
    let misspelt = start(&[("UNICOMM_RANKS", "3"), ("UNICOMM_TIMOUT", "1s")]).finish();
    misspelt.check(0, &[("sum=6;", 3), ("the nearest is UNICOMM_TIMEOUT", 1)]);
}

#[test]
fn code_overrides_the_variable() {
    if is_again() {
        let config = Config::new().ranks(2).set("prefix_output", "yes").unwrap();
        return config.init().and_then(print_sum).unwrap();
    }
    start(&[("UNICOMM_RANKS", "5")]).finish().check(0, &[("sum=3;", 2), ("[1] running", 1), ("[2]", 0)]);
}

#[test]
fn an_absent_link_is_an_error_on_one_node_too() {
    if is_again() {
        return unicomm::init().and_then(print_sum).unwrap();
    }
    let (link, library) = (("UNICOMM_LINK", "ucx"), ("UNICOMM_LIBUCP", "/nowhere/libucp.so"));
    let cause = if cfg!(feature = "ucx") { "/nowhere/libucp.so: cannot open" } else { "feature `ucx`" };
    start(&[link, library, ("UNICOMM_RANKS", "2")]).finish().check(101, &[(cause, 2), ("sum=", 0)]);
    start(&[library, ("UNICOMM_RANKS", "2")]).finish().check(0, &[("sum=3;", 2)]);

    let config = Config::new().set(link.0, link.1).and_then(|config| config.set(library.0, library.1));
    let error = config.unwrap().threads(2, |_| Ok(())).unwrap_err();
    assert!(matches!(error, Error::Library { .. }) && error.to_string().contains(cause), "{error}");
}

#[test]
fn a_second_init_is_an_error_and_harms_nothing() {
    if is_again() {
        assert!(matches!(Config::new().ranks(0).init(), Err(Error::Setting { .. })));
        let world = unicomm::init().unwrap();
        assert!(matches!(unicomm::init(), Err(Error::InvalidArgument { operation: "init", .. })));
        print_sum(world).unwrap();
        return assert!(unicomm::init().is_err());
    }
    start(&[]).finish().check(0, &[("sum=1;", 1)]);
    start(&[("UNICOMM_RANKS", "2")]).finish().check(0, &[("sum=3;", 2)]);
}

#[test]
fn the_status_is_that_of_the_rank_that_failed_first_though_it_exits_last() {
    if is_again() {
        let world = unicomm::init().unwrap();
        if world.rank() == 1 {
            drop(world);
            std::thread::sleep(Duration::from_millis(300));
            std::process::exit(7);
        }
        return world.barrier().unwrap();
    }
    start(&[("UNICOMM_RANKS", "3")]).finish().check(7, &[("unicomm: rank 1 exited with status 7", 1)]);
}

#[test]
fn a_program_that_a_rank_runs_is_a_job_of_its_own() {
    if !is_again() {
        return start(&[("UNICOMM_RANKS", "2")]).finish().check(0, &[("sum=1;", 2), ("sum=3;", 2)]);
    }
    let world = unicomm::init().unwrap();
    if world.size() > 1 {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        assert!(child.args(std::env::args().skip(1)).status().unwrap().success());
    }
    print_sum(world).unwrap();
}

#[test]
fn a_bad_setting_in_code_is_named() {
    assert!(Config::new().set("timout", "1s").unwrap_err().to_string().ends_with("UNICOMM_TIMEOUT"));
    assert!(Config::new().set("UNICOMM_SPIN", "fast").unwrap_err().to_string().contains("auto, on or off"));
    let error = Config::new().ring_size(1).threads(2, |_| Ok(())).unwrap_err();
    assert!(matches!(error, Error::Setting { name, .. } if name == "UNICOMM_RING_SIZE"));
}
