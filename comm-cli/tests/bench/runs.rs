//! Jobs under the local launcher, and what keeps one from starting.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{files_in, shell};

/// Each as `OPERATION BYTES`, once.
fn cases(record: &Value) -> String {
    let results = record["results"].as_array().unwrap().iter();
    let mut cases: Vec<_> =
        results.map(|it| format!("{} {}", it["operation"].as_str().unwrap(), it["bytes"])).collect();
    cases.dedup();
    cases.join(", ")
}

fn keys(value: &Value, path: &str) -> BTreeSet<String> {
    match value {
        Value::Object(fields) if path != ".settings" => {
            fields.iter().flat_map(|(key, value)| keys(value, &format!("{path}.{key}"))).collect()
        }
        Value::Array(items) if !items.is_empty() => items.iter().flat_map(|item| keys(item, path)).collect(),
        _ => [path.to_owned()].into(),
    }
}

#[test]
fn three_ranks_time_every_operation_and_write_every_field_of_version_1() {
    let folder = tempdir().unwrap();
    let line = "UNICOMM_SECRET=private-words-of-the-job $U run -n 3 $U bench --sizes 1001 --pair 2,1 --time 0 \
                --json run.json --svg run.svg";
    let run = shell(folder.path(), line).succeeded();
    assert_eq!(files_in(folder.path()), ["run.json", "run.svg"]);
    assert!(
        run.errors.starts_with("unicomm bench: 29 cases on 3 ranks") && !run.errors.contains(['\r', '\x1b'])
    );

    let text = fs::read_to_string(folder.path().join("run.json")).unwrap();
    let record: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(
        cases(&record),
        "pingpong 1001, stream 1001, halo 1001, burst 1001, put 1001, get 1001, put_signal 1001, fetch_add 8, \
         put_quiet 1001, ring_get 1001, ring_fetch_add 8, put_burst 8, get_burst 8, add_burst 8, barrier 0, \
         broadcast 1001, allreduce 1004, allreduce_sym 1004, allgather 1001, alltoall 1001, iallreduce 1004, \
         reduce 1004, reduce_scatter 1004, scan 1004, gather 1001, scatter 1001, allgatherv 1001, alltoallv 1001, \
         duplicate 0"
    );
    assert_eq!((&record["pair"], &record["nodes"][0]["ranks"]), (&json!([1, 2]), &json!([0, 1, 2])));
    assert!(record["results"].as_array().unwrap().iter().all(|it| it["batches"].as_u64() >= Some(3)));
    assert!(!text.contains("private-words"));
    let promised = keys(&serde_json::from_str(crate::stored::ONE_NODE).unwrap(), "");
    assert!(keys(&record, "").is_superset(&promised), "{text}");

    assert_eq!(shell(folder.path(), "$U bench --from run.json").succeeded().out, run.out);
    let plot = shell(folder.path(), "$U bench --from run.json --svg -").succeeded().out;
    assert_eq!(plot, fs::read_to_string(folder.path().join("run.svg")).unwrap());
}

#[test]
fn one_rank_times_the_collectives_of_a_group_and_refuses_messages() {
    let folder = tempdir().unwrap();
    let run =
        shell(folder.path(), "$U bench messages All_Gather --sizes '3..7, 6' --time 0 --json -").succeeded();
    let record: Value = serde_json::from_str(&run.out).unwrap();
    assert_eq!(
        (cases(&record).as_str(), &record["pair"]),
        ("allgather 3, allgather 6, allgather 7", &Value::Null)
    );
    for operations in ["messages", "barrier pingpong"] {
        shell(folder.path(), &format!("$U bench {operations}")).assert_refused("pingpong needs two ranks");
    }
}

#[test]
fn what_cannot_be_done_is_refused_before_the_timing_and_leaves_no_file() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("old.json"), "kept").unwrap();
    for (line, words) in [
        ("$U bench --json old.json --svg absent/plot.svg", "--svg cannot write \"absent/plot.svg\""),
        ("$U bench --json .", "directory"),
        ("$U bench --json new/", "--json cannot write"),
        ("$U bench --json same --svg ./same", "give each its own file"),
        ("$U bench --from old.json --svg old.json", "give each its own file"),
        ("$U bench --json old.json --sizes 1000g", "choose smaller --sizes"),
        ("$U bench --sizes 8,x", "\"x\" is not a size"),
        ("$U bench shuffle", "allgather"),
        ("$U bench --pair 1,1", "two different ranks"),
        ("UNICOMM_RANKS=2 $U bench --pair 0,2", "the last rank of this job is 1"),
        ("UNICOMM_RANKS=2 $U bench scan --device gpu", "scan has no form in GPU memory"),
        ("UNICOMM_LIBCUDA=/nowhere $U bench --device gpu --json new.json", "--device gpu: "),
        ("UNICOMM_LIBMPI=/nowhere $U bench --against mpi", "`mpiexec -n 2 unicomm bench --against mpi`"),
        ("$U run -n 2 sh -c '$U bench --sizes 1$UNICOMM_JOB_RANK'", "rank 1 was given other arguments"),
    ] {
        shell(folder.path(), line).assert_refused(words);
    }
    assert_eq!(files_in(folder.path()), ["old.json"]);
    assert_eq!(fs::read_to_string(folder.path().join("old.json")).unwrap(), "kept");
}

#[test]
fn a_file_that_rank_0_cannot_write_fails_every_rank_and_spares_the_rest_of_the_results() {
    let folder = tempdir().unwrap();
    let line = "$U run -n 3 sh -c '$U bench barrier --time 0 --json /dev/full --svg run.svg; echo status $?'";
    let run = shell(folder.path(), line);
    assert_eq!(
        (run.out.matches("status 1").count(), run.errors.matches("/dev/full").count()),
        (3, 1),
        "{run:#?}"
    );
    assert!(run.out.contains("\nbarrier ") && files_in(folder.path()) == ["run.svg"], "{run:#?}");
}

#[test]
fn gpu_memory_is_timed_and_checked_on_the_stand_in_driver() {
    let Some(driver) = comm_test::gpu::stand_in::library() else { return };
    let line = format!(
        "UNICOMM_LIBCUDA={} $U run -n 3 $U bench --device gpu --sizes 1001 --time 0 --json -",
        shell_words::quote(driver.to_str().unwrap())
    );
    let record: Value =
        serde_json::from_str(&shell(tempdir().unwrap().path(), &line).succeeded().out).unwrap();
    assert_eq!(
        cases(&record),
        "pingpong 1001, stream 1001, halo 1001, burst 1001, put 1001, get 1001, put_signal 1001, barrier 0, \
         broadcast 1001, allreduce 1004, allreduce_sym 1004, allgather 1001, alltoall 1001, reduce 1004, \
         reduce_scatter 1004, gather 1001, scatter 1001, alltoallv 1001"
    );
    assert_eq!(
        (&record["device"], &record["nodes"][0]["gpus"][2]["name"]),
        (&json!("gpu"), &json!("stand-in"))
    );
}
