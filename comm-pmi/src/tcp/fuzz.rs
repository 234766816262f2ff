//! Any bytes as a handshake or a unique id, and any text in the variables of Slurm and torchrun.

use std::net::{Ipv4Addr, SocketAddr};

use comm_backend::launchers::{Environment, SLURM, TORCHRUN};
use comm_backend::tcp::{Answer, Claim, Credentials, Greeting, SignedClaim, Verdict};
use comm_core::internal::Settings;
use comm_fuzz::{Input, Part, Seed};
use hmac_sha256::Hash;

use super::{MOST_RANKS, UniqueId};

/// The input is laid over a true handshake. A proof holds only if nothing before it was changed.
pub(crate) fn handshake() -> Part {
    fn body(mut input: Input<'_>) -> bool {
        let (credentials, address) =
            (Credentials::new(b"job", b"secret"), SocketAddr::from((Ipv4Addr::LOCALHOST, 7)));
        let greeting = credentials.greet(address).unwrap();
        let signed = credentials.sign(&greeting, Claim { rank: 1, size: 2, is_host: false }).unwrap();
        let answer = credentials.answer(&greeting, &signed, Verdict::OtherSize(3));
        let heard: (Greeting, SignedClaim, Answer) =
            (overlay(greeting, &mut input), overlay(signed, &mut input), overlay(answer, &mut input));

        let all_but_nonce = ..greeting.len() - 16;
        let is_greeted = credentials.check_greeting(&heard.0, address).is_ok();
        assert_eq!(is_greeted, heard.0[all_but_nonce] == greeting[all_but_nonce]);
        assert_eq!(
            credentials.verify(&heard.0, &heard.1).is_some(),
            (heard.0, heard.1) == (greeting, signed)
        );
        let verdict = credentials.read_answer(&heard.0, &heard.1, &heard.2);
        assert_eq!(verdict, (heard == (greeting, signed, answer)).then_some(Verdict::OtherSize(3)));
        verdict.is_some()
    }
    Part { body, seeds: vec![vec![0; size_of::<(Greeting, SignedClaim, Answer)>()]] }
}

fn overlay<const N: usize>(bytes: [u8; N], input: &mut Input<'_>) -> [u8; N] {
    let changes = input.array::<N>();
    std::array::from_fn(|at| bytes[at] ^ changes[at])
}

/// As text, as bytes, or as bytes with the checksum put right, which no fuzzer would find.
pub(crate) fn unique_id() -> Part {
    fn with_checksum(bytes: [u8; UniqueId::LEN - 4]) -> Vec<u8> {
        [&bytes, &Hash::hash(&bytes)[..4]].concat()
    }
    fn body(mut input: Input<'_>) -> bool {
        let read = match input.below(3) {
            0 => input.text().parse(),
            1 => UniqueId::from_bytes(input.rest()),
            _ => UniqueId::from_bytes(&with_checksum(input.array())),
        };
        let Ok(id) = read else { return false };
        assert_eq!(id.to_string().parse::<UniqueId>().unwrap(), id);
        assert!(format!("{id:?}").contains("addresses"));
        true
    }
    let id = UniqueId::from_bytes(&with_checksum([1; _])).unwrap();
    let forms = [id.to_string().into_bytes(), id.to_bytes().into(), id.to_bytes().into()];
    Part {
        body,
        seeds: (0..).zip(forms).map(|(form, bytes)| Seed::default().numbers(&[form]).rest(bytes)).collect(),
    }
}

/// A line for each variable.
pub(crate) fn variables() -> Part {
    const NAMES: [&[&str]; 2] = [
        &[
            "RANK",
            "WORLD_SIZE",
            "MASTER_ADDR",
            "MASTER_PORT",
            "LOCAL_WORLD_SIZE",
            "TORCHELASTIC_RUN_ID",
            "TORCHELASTIC_USE_AGENT_STORE",
        ],
        &[
            "SLURM_PROCID",
            "SLURM_STEP_NUM_TASKS",
            "SLURM_STEP_NODELIST",
            "SLURM_JOB_ID",
            "SLURM_STEP_ID",
            "SLURM_GTIDS",
            "SLURM_STEP_NUM_NODES",
        ],
    ];
    fn body(mut input: Input<'_>) -> bool {
        let (launcher, text) = (input.below(2), input.text());
        let environment = Environment::new(NAMES[launcher].iter().copied().zip(text.lines()).collect(), []);
        let Ok(job) = super::read([&TORCHRUN, &SLURM][launcher], &environment, &Settings::default()) else {
            return false;
        };
        assert!(job.rank < job.size && job.size <= MOST_RANKS, "{text:?}");
        assert!(!job.host.is_empty() && !job.ports.is_empty() && !job.ports.contains(&0), "{text:?}");
        true
    }
    Part {
        body,
        seeds: ["\x001\n4\n[::1]\n29500\n2\nrun\nTrue", "\x010\n4\nn[1-2]\n77\n0\n0\n2"]
            .map(Vec::from)
            .into(),
    }
}
