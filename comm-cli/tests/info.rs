//! `unicomm info`, as a user runs it.

use std::process::Command;

use serde_json::{Value, json};

const UNICOMM: &str = env!("CARGO_BIN_EXE_unicomm");

fn unicomm(arguments: &[&str], variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let mut command = Command::new(UNICOMM);
    command.args(arguments).env_clear().env("UNICOMM_TIMEOUT", "60s").envs(variables.iter().copied());
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

fn json(arguments: &[&str], variables: &[(&str, &str)]) -> (Option<i32>, Value) {
    let (status, text) = unicomm(&[arguments, &["info", "--json"]].concat(), variables);
    (status, serde_json::from_str(&text).unwrap())
}

fn setting<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["settings"].as_array().unwrap().iter().find(|setting| setting["name"] == name).unwrap()
}

#[test]
fn it_lists_settings_and_attempts_and_hides_the_secret() {
    let path = "/nowhere/\"lib\"\n\u{1b}[2Jpmix.so";
    let variables = [("UNICOMM_LIBPMIX", path), ("UNICOMM_SECRET", "a password that stays private")];
    let (status, report) = json(&[], &variables);
    assert_eq!(status, Some(0));
    assert_eq!(
        (&report["version"], &report["launcher"], &report["job"]),
        (&json!(1), &json!("none"), &Value::Null)
    );
    assert_eq!(setting(&report, "UNICOMM_LIBPMIX")["origin"], "variable");
    assert_eq!(setting(&report, "UNICOMM_BOOTSTRAP")["origin"], "default");
    assert_eq!(report["libraries"][0]["path"], Value::Null);
    assert_eq!(report["libraries"][0]["attempts"][0]["candidate"], path);
    assert!(!report["cpu"]["features"].as_array().unwrap().is_empty());

    let (_, text) = unicomm(&["info"], &variables);
    assert!(text.contains("PMIx: not found\n  tried /nowhere/") && !text.contains('\u{1b}'), "{text}");
    assert!(!text.contains("password") && !report.to_string().contains("password"));
}

#[test]
fn it_still_reports_when_a_program_could_not_start() {
    let variables = [("UNICOMM_SPIN", "perhaps"), ("UNICOMM_RANK", "2"), ("PMI_FD", "900")];
    let (status, report) = json(&[], &variables);
    assert_eq!((status, &report["launcher"]), (Some(1), &json!("pmi")));
    assert!(report["errors"][0].as_str().unwrap().starts_with("UNICOMM_SPIN"));
    assert!(report["errors"][1].as_str().unwrap().contains("left over"));
    assert!(report["warnings"][0].as_str().unwrap().contains("UNICOMM_RANKS"));
    assert_eq!(unicomm(&["info", "--alone"], &variables[2..]).0, Some(0));
}

#[test]
fn it_names_the_variables_of_a_launcher_that_it_cannot_use_but_not_its_secret() {
    let (status, report) = json(&[], &[("PALS_RANKID", "3"), ("PMI_SHARED_SECRET", "private")]);
    assert_eq!((status, &report["launcher"]), (Some(1), &Value::Null));
    assert_eq!(report["launcher_variables"], json!([{"name": "PALS_RANKID", "value": "3"}]));
    assert!(report["errors"][0].as_str().unwrap().contains("PALS_RANKID=3"));
}

#[test]
fn it_says_which_blas_a_program_would_use() {
    let (status, text) = unicomm(&["info"], &[("UNICOMM_BLAS", "rust")]);
    assert!(status == Some(0) && text.contains("BLAS: built in\n  version: Rust BLAS"), "{text}");
    let (status, text) = unicomm(&["info"], &[("UNICOMM_LIBBLAS", "/nowhere/libblas.so")]);
    assert!(status == Some(1) && text.contains("BLAS: not found\n  tried /nowhere/libblas.so"), "{text}");
}

#[test]
fn under_a_launcher_one_rank_prints_the_layout() {
    let (status, report) = json(&["run", "-n", "3", UNICOMM], &[]);
    assert_eq!((status, &report["launcher"]), (Some(0), &json!("local")));
    assert_eq!(report["job"]["nodes"][0]["ranks"], json!([0, 1, 2]));
    assert_eq!(report["job"]["nodes"].as_array().unwrap().len(), 1);
}

#[test]
fn a_problem_on_another_rank_is_reported_too() {
    let script = "[ $UNICOMM_JOB_RANK = 0 ] || export UNICOMM_SPIN=perhaps; exec \"$0\" info 2>&1";
    let (status, text) = unicomm(&["run", "-n", "2", "/bin/sh", "-c", script, UNICOMM], &[]);
    assert!(status == Some(1) && text.contains("on rank 1: UNICOMM_SPIN"), "{text}");
}

#[test]
fn it_says_which_link_a_job_would_take_and_why() {
    let (status, report) = json(&["run", "-n", "2", UNICOMM], &[("UNICOMM_LIBUCP", "/nowhere/libucp.so")]);
    let link = &report["link"];
    assert_eq!((status, &link["name"], &link["needed"]), (Some(0), &json!("tcp"), &json!(false)));
    let reason = link["reason"].as_str().unwrap();
    assert!(reason.starts_with("no rank has a fast network card") || reason.starts_with("rank 0 cannot use"));

    let (status, text) =
        unicomm(&["info"], &[("UNICOMM_LINK", "ucx"), ("UNICOMM_LIBUCP", "/nowhere/libucp.so")]);
    assert_eq!(status, Some(1));
    for part in [
        "Link: ucx, if a job spans nodes\n  UNICOMM_LINK asks for it\n",
        "UCX: not found\n  tried /nowhere/libucp.so",
        "Errors\n  UNICOMM_LINK asks for ucx, but no usable UCX library was found",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn it_says_what_carries_gpu_data_between_nodes() {
    let Some(stand_in) = comm_test::gpu::stand_in::library().and_then(|path| path.to_str()) else { return };
    let (driver, named) = (("UNICOMM_LIBCUDA", stand_in), ("UNICOMM_LIBNCCL", stand_in));
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(stand_in, folder.path().join("libnccl.so.2")).unwrap();
    let (unnamed, old) =
        (("LD_LIBRARY_PATH", folder.path().to_str().unwrap()), ("STAND_IN_NCCL_VERSION", "21003"));
    for (variables, status, through, words) in [
        ([driver, named, named], 0, json!("NCCL"), "between nodes: NCCL 2.30.7, from /"),
        (
            [driver, named, ("UNICOMM_GPU_NCCL", "off")],
            0,
            json!("host"),
            "between nodes: through the host's memory",
        ),
        ([driver, unnamed, old], 0, json!("host"), "is NCCL 2.10.3, and unicomm needs 2.19.0"),
        ([driver, named, old], 1, json!(null), "between nodes: nothing"),
    ] {
        let (found, report) = json(&[], &variables);
        assert_eq!((found, &report["version"]), (Some(status), &json!(1)));
        assert_eq!(report["gpu_drivers"][0]["between_nodes"]["through"], through);
        let (_, text) = unicomm(&["info"], &variables);
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn it_says_why_there_is_no_gpu() {
    let variables = [("UNICOMM_LIBCUDA", "/nowhere/libcuda.so.1"), ("HIP_VISIBLE_DEVICES", "-1")];
    let (status, report) = json(&[], &variables);
    let [cuda, hip] = [0, 1].map(|at| &report["gpu_drivers"][at]);
    assert_eq!(
        (status, &cuda["vendor"], &cuda["devices"], &hip["devices"]),
        (Some(0), &json!("CUDA"), &json!([]), &json!([]))
    );
    assert!(hip["reason"].as_str().unwrap().contains("HIP"));
    let (_, text) = unicomm(&["info"], &variables);
    for part in ["GPUs, CUDA: none\n", "/nowhere/libcuda.so.1: cannot open", "\n  HIP_VISIBLE_DEVICES=-1\n"] {
        assert!(text.contains(part), "{text}");
    }
}
