//! One context for each thread and device.

use std::cell::RefCell;
use std::rc::Rc;

use comm_core::Result;

use super::{Context, Place};

thread_local! {
    static CACHE: RefCell<Vec<Rc<Context>>> = const { RefCell::new(Vec::new()) };
}

impl Context {
    /// This thread's context for the host or for that GPU, which is made on first use and dropped when the
    /// thread ends. One that [`shutdown`](crate::shutdown) has destroyed is replaced.
    ///
    /// Its stream and modes stay as the last user on the thread left them.
    #[track_caller]
    pub fn cached<'a>(place: impl Into<Place<'a>>) -> Result<Rc<Self>> {
        let place = place.into();
        let known = CACHE.try_with(|cache| {
            let mut cache = cache.borrow_mut();
            cache.retain(|context| context.slot.is_alive());
            cache.iter().find(|context| context.device() == place.device()).cloned()
        });
        if let Ok(Some(context)) = known {
            return Ok(context);
        }
        let context = Rc::new(Self::new(place)?);
        // The cache is gone only in a thread's destructors, whose caller is then the only owner.
        _ = CACHE.try_with(|cache| cache.borrow_mut().push(context.clone()));
        Ok(context)
    }
}
