//! The collectives on slices. Each is one row of a table, in [`moves`] or [`reductions`], which gives it three forms:
//! blocking, in a scope, and with owned buffers. All three check their arguments by making the same [`plan`].

/// A row has the blocking call's documentation and signature, the owned call's name, and the method that makes the plan.
///
/// An input that is apart from the output stands in brackets, with the name of its type in the owned call. A reduction's
/// function comes after a semicolon. With `via`, the blocking form is private and has that name, so that a short path can
/// go in front of it.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        $name:ident<T: $bound:ident>(
            $([$input:ident: $owner:ident $(, $counts:ident)?])? $output:ident $(, $argument:ident: $type:ty)*
            $(; $combine:ident $(, $root:ident)?)?
        ) $(via $long:ident)?, $start:ident => $plan:ident($kind:expr $(, $more:expr)*);
    )*) => {
        impl Team {$(
            collectives! {
                @first_of $([fn $long])? [$(#[$doc])* pub fn $name] <T: $bound>(
                    $($input: &[T], $($counts: &[usize],)?)?
                    $output: &mut [T],
                    $($argument: $type,)*
                    $($combine: impl Fn(T, T) -> T, $($root: usize,)?)?
                ) |team| {
                    let _call = team.caller().call(stringify!($name), $kind.root());
                    let buffers = Buffers::in_place($output)$(.reading($input))?;
                    // SAFETY: the buffers are borrowed for this call.
                    unsafe { team.$plan($kind, buffers $(, $more)*)?.run(team) }
                }
            }
        )*}

        impl<'scope> Scope<'scope, '_> {$(
            #[doc = concat!("Starts [`", stringify!($name), "`](Team::", stringify!($name), "), and gives `", stringify!($output), "` back.")]
            $(#[doc = concat!("\n`", stringify!($combine), "` may run on another thread, and may not call unicomm.")])?
            #[track_caller]
            pub fn $name<'a: 'scope, T: $bound>(
                &'scope self,
                $($input: &'scope [T], $($counts: &[usize],)?)?
                $output: &'a mut [T],
                $($argument: $type,)*
                $($combine: impl Fn(T, T) -> T + Copy + Send + 'scope, $($root: usize,)?)?
            ) -> Result<Request<'scope, &'a mut [T]>> {
                let _call = self.team.caller().call(concat!("start ", stringify!($name)), $kind.root());
                let buffers = Buffers::in_place($output)$(.reading($input))?;
                let plan = self.team.$plan($kind, buffers $(, $more)*)?;
                // SAFETY: the buffers are borrowed until the scope has seen its last collective finish, or has failed
                // the team. A function is `Send`.
                unsafe { self.start(plan, Output::whole(buffers.output)) }
            }
        )*}

        #[allow(unused_parens, reason = "one buffer is given back by itself, and two as a pair")]
        impl Team {$(
            #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), "), and gives its buffers back.")]
            $(#[doc = concat!("\n`", stringify!($combine), "` may run on another thread, and may not call unicomm.")])?
            #[track_caller]
            pub fn $start<T: $bound, $($owner: AsRef<[T]> + Send + 'static,)? B: AsMut<[T]> + Send + 'static>(
                &self,
                $($input: $owner, $($counts: &[usize],)?)?
                $output: B,
                $($argument: $type,)*
                $($combine: impl Fn(T, T) -> T + Copy + Send + 'static, $($root: usize,)?)?
            ) -> Result<Pending<($($owner,)? B)>> {
                let _call = self.caller().call(stringify!($start), $kind.root());
                self.start_owned(stringify!($name), ($($input,)? $output), |buffers, _| buffers, |($($input,)? $output)| {
                    let buffers = Buffers::in_place(B::as_mut($output))$(.reading($owner::as_ref($input)))?;
                    // SAFETY: the request keeps the buffers until the ticket is finished or the team has ended. A
                    // function is `Send`.
                    unsafe { self.$plan($kind, buffers $(, $more)*)?.start(self) }
                })
            }
        )*}
    };
    (@first_of [$($head:tt)*] $([$($other:tt)*])? <T: $bound:ident>($($parameters:tt)*) |$team:ident| $body:block) => {
        #[track_caller]
        $($head)*<T: $bound>(&self, $($parameters)*) -> Result<()> {
            let $team = self;
            $body
        }
    };
}

mod barrier;
mod folds;
mod moves;
mod plan;
mod reductions;
