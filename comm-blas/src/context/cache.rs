//! One context for each thread and device.

use std::cell::RefCell;
use std::rc::Rc;

use comm_core::Result;

use super::{Context, Place};

thread_local! {
    /// Each with whether it was made with a job's settings.
    static CACHE: RefCell<Vec<(Rc<Context>, bool)>> = const { RefCell::new(Vec::new()) };
}

impl Context {
    /// This thread's context for the host or for that GPU, which is made on first use and dropped when the
    /// thread ends. One that [`shutdown`](crate::shutdown) has destroyed is replaced, and so is one that
    /// was made without a job's settings when `place` has them.
    ///
    /// Its stream and modes stay as the last user on the thread left them.
    #[track_caller]
    pub fn cached<'a>(place: impl Into<Place<'a>>) -> Result<Rc<Self>> {
        let place = place.into();
        let is_of_job = matches!(place, Place::Team(_) | Place::Gpu(_));
        let known = CACHE.try_with(|cache| {
            let (mut cache, is_here) =
                (cache.borrow_mut(), |context: &Context| context.device() == place.device());
            cache.retain(|(context, was_of_job)| {
                context.slot.is_alive() && !(is_here(context) && is_of_job && !was_of_job)
            });
            cache.iter().map(|(context, _)| context).find(|context| is_here(context)).cloned()
        });
        if let Ok(Some(context)) = known {
            return Ok(context);
        }
        let context = Rc::new(Self::new(place)?);
        // The cache is gone only in a thread's destructors, whose caller is then the only owner.
        _ = CACHE.try_with(|cache| cache.borrow_mut().push((context.clone(), is_of_job)));
        Ok(context)
    }
}
