//! The collectives that can be started. One table gives each its form in a scope and its form with owned buffers.

use std::ptr;

use bytemuck::Pod;

use super::request::{Output, Request};
use super::{Key, Pending, Scope};
use crate::Result;
use crate::api::plan::{Operands, Plan};
use crate::api::team::Team;
use crate::base::reduce::{Op, Operand};
use crate::collective::Goal;

/// A row has the blocking call's name and arguments, the owned call's name, the rank that a trace shows, and the plan.
/// An input `[apart]` from the output stands in brackets, and a reduction's function after a semicolon.
macro_rules! collectives {
    ($(
        $name:ident<T: $bound:ident>(
            $([$input:ident $(, $counts:ident)?])? $output:ident $(, $argument:ident: $type:ty)*
            $(; $combine:ident $(, $last:ident)?)?
        ) $start:ident, $peer:expr, |$team:ident| $plan:expr;
    )*) => {
        impl<'scope> Scope<'scope, '_> {$(
            #[doc = concat!("Starts [`", stringify!($name), "`](Team::", stringify!($name), "), and gives `", stringify!($output), "` back.")]
            $(#[doc = concat!("\n`", stringify!($combine), "` may run on another thread, and may not call unicomm.")])?
            #[track_caller]
            pub fn $name<'a: 'scope, T: $bound>(
                &'scope self,
                $($input: &'scope [T], $($counts: &[usize],)?)?
                $output: &'a mut [T],
                $($argument: $type,)*
                $($combine: impl Fn(T, T) -> T + Copy + Send + 'scope, $($last: usize,)?)?
            ) -> Result<Request<'scope, &'a mut [T]>> {
                let $team = self.team;
                let _call = $team.caller().call(concat!("start ", stringify!($name)), $peer);
                self.start_on($output, |$output| $plan)
            }
        )*}

        impl Team {$(
            collectives! {
                @owned $name $start $bound, $peer, |$team| $plan,
                [$($input $($counts)?)?] $output ($($argument: $type,)*) [$($combine $($last)?)?]
            }
        )*}
    };
    (
        @owned $name:ident $start:ident $bound:ident, $peer:expr, |$team:ident| $plan:expr,
        [] $output:ident ($($arguments:tt)*) [$($combine:ident $($last:ident)?)?]
    ) => {
        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), "), and gives the buffer back.")]
        $(#[doc = concat!("\n`", stringify!($combine), "` may run on another thread, and may not call unicomm.")])?
        #[track_caller]
        pub fn $start<T: $bound, B: AsMut<[T]> + Send + 'static>(
            &self,
            $output: B,
            $($arguments)*
            $($combine: impl Fn(T, T) -> T + Copy + Send + 'static, $($last: usize,)?)?
        ) -> Result<Pending<B>> {
            let $team = self;
            let _call = self.caller().call(stringify!($start), $peer);
            self.start_on(stringify!($name), $output, |$output| {
                let $output = $output.as_mut();
                $plan
            })
        }
    };
    (
        @owned $name:ident $start:ident $bound:ident, $peer:expr, |$team:ident| $plan:expr,
        [$input:ident $($counts:ident)?] $output:ident ($($arguments:tt)*) [$($combine:ident)?]
    ) => {
        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), "), and gives both buffers back.")]
        $(#[doc = concat!("\n`", stringify!($combine), "` may run on another thread, and may not call unicomm.")])?
        #[track_caller]
        pub fn $start<T: $bound, A: AsRef<[T]> + Send + 'static, B: AsMut<[T]> + Send + 'static>(
            &self,
            $input: A,
            $($counts: &[usize],)?
            $output: B,
            $($arguments)*
            $($combine: impl Fn(T, T) -> T + Copy + Send + 'static,)?
        ) -> Result<Pending<(A, B)>> {
            let $team = self;
            let _call = self.caller().call(stringify!($start), $peer);
            self.start_on(stringify!($name), ($input, $output), |($input, $output)| {
                let ($input, $output) = (A::as_ref($input), $output.as_mut());
                $plan
            })
        }
    };
}

collectives! {
    broadcast<T: Pod>(data, root: usize)
        start_broadcast, Some(root), |team| team.plan_broadcast(data, root);
    gather<T: Pod>([mine] all, root: usize)
        start_gather, Some(root), |team| team.plan_gather(mine, all, root);
    scatter<T: Pod>([all] mine, root: usize)
        start_scatter, Some(root), |team| team.plan_scatter(all, mine, root);
    all_gather<T: Pod>([mine] all)
        start_all_gather, None, |team| team.plan_all_gather(mine, all);
    all_to_all<T: Pod>([outgoing] incoming)
        start_all_to_all, None, |team| team.plan_all_to_all(outgoing, incoming);

    gather_varying<T: Pod>([mine] all, counts: &[usize], root: usize)
        start_gather_varying, Some(root), |team| team.plan_gather_varying(mine, all, counts, root);
    scatter_varying<T: Pod>([all, counts] mine, root: usize)
        start_scatter_varying, Some(root), |team| team.plan_scatter_varying(all, counts, mine, root);
    all_gather_varying<T: Pod>([mine] all, counts: &[usize])
        start_all_gather_varying, None, |team| team.plan_all_gather_varying(mine, all, counts);
    all_to_all_varying<T: Pod>([outgoing, send_counts] incoming, recv_counts: &[usize])
        start_all_to_all_varying, None,
        |team| team.plan_all_to_all_varying(outgoing, send_counts, incoming, recv_counts);
    reduce_scatter_varying<T: Operand>([all, counts] mine, op: Op)
        start_reduce_scatter_varying, None, |team| team.plan_reduce_scatter_varying(all, counts, mine, op);

    all_reduce<T: Operand>(data, op: Op)
        start_all_reduce, None, |team| team.plan_fold(Goal::All, Operands::in_place(data), op);
    reduce<T: Operand>(data, op: Op, root: usize)
        start_reduce, Some(root), |team| team.plan_fold(Goal::Root(root), Operands::in_place(data), op);
    reduce_scatter<T: Operand>([all] mine, op: Op)
        start_reduce_scatter, None, |team| team.plan_fold(Goal::Scatter, Operands::apart(all, mine), op);
    scan<T: Operand>(data, op: Op)
        start_scan, None, |team| team.plan_fold(Goal::Scan, Operands::in_place(data), op);
    exclusive_scan<T: Operand>(data, op: Op)
        start_exclusive_scan, None, |team| team.plan_fold(Goal::ExclusiveScan, Operands::in_place(data), op);

    all_reduce_into<T: Operand>([input] output, op: Op)
        start_all_reduce_into, None, |team| team.plan_fold(Goal::All, Operands::apart(input, output), op);
    reduce_into<T: Operand>([input] output, op: Op, root: usize)
        start_reduce_into, Some(root),
        |team| team.plan_fold(Goal::Root(root), Operands::apart(input, output), op);
    scan_into<T: Operand>([input] output, op: Op)
        start_scan_into, None, |team| team.plan_fold(Goal::Scan, Operands::apart(input, output), op);
    exclusive_scan_into<T: Operand>([input] output, op: Op)
        start_exclusive_scan_into, None,
        |team| team.plan_fold(Goal::ExclusiveScan, Operands::apart(input, output), op);

    all_reduce_with<T: Pod>(data; combine)
        start_all_reduce_with, None, |team| team.plan_keeping(Goal::All, Operands::in_place(data), None, combine);
    reduce_with<T: Pod>(data; combine, root)
        start_reduce_with, Some(root),
        |team| team.plan_keeping(Goal::Root(root), Operands::in_place(data), None, combine);
    reduce_scatter_with<T: Pod>([all] mine; combine)
        start_reduce_scatter_with, None,
        |team| team.plan_keeping(Goal::Scatter, Operands::apart(all, mine), None, combine);
    scan_with<T: Pod>(data; combine)
        start_scan_with, None, |team| team.plan_keeping(Goal::Scan, Operands::in_place(data), None, combine);
    exclusive_scan_with<T: Pod>(data, first: T; combine)
        start_exclusive_scan_with, None,
        |team| team.plan_keeping(Goal::ExclusiveScan, Operands::in_place(data), Some(first), combine);
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a [`barrier`](Team::barrier).
    ///
    /// Like all collectives of a team, blocking or not, it runs in the order in which they were called.
    #[track_caller]
    pub fn barrier(&'scope self) -> Result<Request<'scope, ()>> {
        let _call = self.team.caller().call("start barrier", None);
        self.start(self.team.plan_barrier()?, Output::NOTHING)
    }

    /// Starts a collective that hands `output` back.
    #[inline(always)]
    fn start_on<'a: 'scope, T>(
        &'scope self,
        output: &'a mut [T],
        plan: impl FnOnce(&'scope mut [T]) -> Result<Plan<'scope>>,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let output = ptr::from_mut(output);
        // SAFETY: it came from a reference, and is used again only when the collective is complete.
        self.start(plan(unsafe { &mut *output })?, Output::whole(output))
    }

    #[inline(always)]
    fn start<O>(&'scope self, plan: Plan<'scope>, output: Output<O>) -> Result<Request<'scope, O>> {
        let operation = plan.signature.name();
        // SAFETY: the borrows last until the scope has seen its last collective finish, or has failed the team. The
        // table asks for functions that are `Send`.
        let ticket = unsafe { plan.start(self.team)? };
        Ok(self.request(operation, Key::Collective(ticket), output))
    }
}

impl Team {
    /// Starts a [`barrier`](Self::barrier). It first waits for this team's puts to other nodes to land.
    ///
    /// Like all collectives of a team, blocking or not, it runs in the order in which they were called.
    #[track_caller]
    pub fn start_barrier(&self) -> Result<Pending<()>> {
        let _call = self.caller().call("start_barrier", None);
        self.start_on("barrier", (), |()| self.plan_barrier())
    }

    #[inline]
    fn start_on<B: Send + 'static>(
        &self,
        operation: &'static str,
        buffers: B,
        plan: impl for<'a> FnOnce(&'a mut B) -> Result<Plan<'a>>,
    ) -> Result<Pending<B>> {
        // SAFETY: the request keeps the buffers until the ticket is finished or the team has ended. The table asks for
        // functions that are `Send`.
        let start = |buffers: &mut B| unsafe { plan(buffers)?.start(self) }.map(Key::Collective);
        self.start_owned(operation, buffers, |buffers, _| buffers, start)
    }
}
