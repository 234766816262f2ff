//! Turns the core's errors into the exceptions of `unicomm._errors`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use unicomm::Error;

/// What is wrong with an argument, and what to change.
#[derive(Debug)]
pub(crate) struct Refusal(pub(crate) String);

impl From<String> for Refusal {
    fn from(detail: String) -> Self {
        Self(detail)
    }
}

impl From<&str> for Refusal {
    fn from(detail: &str) -> Self {
        Self(detail.into())
    }
}

impl From<PyErr> for Refusal {
    fn from(error: PyErr) -> Self {
        // torch adds its C++ stack.
        Self(format!("cannot be used: {}", error.to_string().lines().next().unwrap_or_default()))
    }
}

impl Refusal {
    /// For a call that is not collective.
    #[cold]
    pub(crate) fn of(self, operation: &'static str) -> Failure {
        Error::invalid(operation, self.0).into()
    }
}

/// Why a call has ended. It is boxed to keep a success small.
#[derive(Debug)]
pub(crate) enum Failure {
    Core(Box<Error>),
    /// Raised by a signal's handler or by a function of the program.
    Python(Box<PyErr>),
}

pub(crate) type Outcome<T> = Result<T, Failure>;

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Core(error.into())
    }
}

impl From<PyErr> for Failure {
    #[cold]
    fn from(error: PyErr) -> Self {
        Self::Python(error.into())
    }
}

impl From<Failure> for PyErr {
    #[cold]
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Core(error) => {
                Python::attach(|py| exception(py, &error).map_or_else(|it| it, PyErr::from_value))
            }
            Failure::Python(error) => *error,
        }
    }
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let fields = PyDict::new(py);
    macro_rules! set {
        ($($name:ident = $value:expr),*) => {{ $(fields.set_item(stringify!($name), $value)?;)* }};
    }
    match error {
        Error::PeerLost { rank, .. } => set!(rank = rank),
        Error::Timeout { waited, missing, .. } => set!(waited = waited.as_secs_f64(), missing = missing),
        Error::Truncated { from, tag, message_bytes, buffer_bytes, .. } => {
            set!(source = from, tag = tag, message_bytes = message_bytes, buffer_bytes = buffer_bytes)
        }
        Error::InvalidArgument { operation, .. } => set!(operation = operation),
        Error::Setting { name, .. } => set!(name = name),
        Error::KeyNotFound { rank, key, .. } => set!(rank = rank, key = key),
        Error::Library { library, .. } => set!(library = library),
        Error::Backend { library, code, .. } => set!(library = library, code = code),
        Error::System { cause, .. } => set!(errno = cause.raw_os_error()),
        _ => {}
    }
    // `Debug` starts with the name of the variant.
    let (described, classes) = (format!("{error:?}"), py.import("unicomm._errors")?);
    let class = classes
        .getattr(described.split(':').next().unwrap_or_default())
        .or_else(|_| classes.getattr("Error"))?;
    let exception = class.call1((error.to_string(),))?;
    exception.getattr("__dict__")?.call_method1("update", (fields,))?;
    Ok(exception)
}
