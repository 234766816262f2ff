//! Grids, halos and array files.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use unicomm::Result;
use unicomm::patterns::{self, HaloPlan, npy};

use crate::array::{Access, Array, Span};
use crate::element::Dtype;
use crate::error::{Outcome, Refusal};
use crate::interpreter::SHORT;
use crate::one_sided::dtype_of;
use crate::team::{Team, drop_detached};

type Any<'py> = Bound<'py, PyAny>;

/// Converts an argument of a collective.
fn convert<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Any<'py>) -> Result<T, Refusal> {
    value.extract().map_err(|error: T::Error| {
        format!("`{name}` cannot be {value:?}: {}", error.into().value(value.py())).into()
    })
}

fn convert_or<'py, T: FromPyObjectOwned<'py>>(
    name: &str,
    value: Option<&Any<'py>>,
    default: T,
) -> Result<T, Refusal> {
    value.map_or(Ok(default), |value| convert(name, value))
}

/// A rank's array for a block, whose shape must start with `shape` unless it is flat.
fn local_array(object: &Any<'_>, shape: &[usize], access: Access) -> Result<Array, Refusal> {
    match object.getattr(pyo3::intern!(object.py(), "shape")).and_then(|it| it.extract::<Vec<usize>>()) {
        Ok(found) if found.len() > 1 && !found.starts_with(shape) => Err(format!(
            "the array has the shape {found:?}, but the block with its ghost cells has {shape:?}"
        )
        .into()),
        _ => Array::of(object, "array", access).inspect(|array| array.pin(object.py())),
    }
}

/// A rank's box of a global array, with layers of ghost cells around it.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Block(patterns::Block);

macro_rules! tuples {
    ($type:ty: $($(#[doc = $doc:literal])* $name:ident,)*) => {
        #[pymethods]
        impl $type {$(
            $(#[doc = $doc])*
            #[getter]
            fn $name<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
                PyTuple::new(py, self.0.$name())
            }
        )*}
    };
}

tuples! { Block:
    /// The shape of the whole array.
    global_shape,
    /// The global index of the box's first cell.
    start,
    /// The shape of the box, without ghost cells.
    shape,
    /// The ghost cells on each side, in each dimension.
    ghosts,
    /// The shape of the rank's array, with ghost cells.
    local_shape,
}

#[pymethods]
impl Block {
    #[new]
    fn new(global_shape: Vec<usize>, start: Vec<usize>, shape: Vec<usize>) -> Outcome<Self> {
        Ok(Self(patterns::Block::new(&global_shape, &start, &shape)?))
    }

    /// The same box, with `widths[d]` ghost cells on both sides in dimension `d`.
    fn with_ghosts(&self, widths: Vec<usize>) -> Outcome<Self> {
        Ok(Self(self.0.with_ghosts(&widths)?))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// A team's ranks as a Cartesian grid, each with a block of a global array. Making one is collective.
///
/// `periodic` says which dimensions wrap round. `shape` gives the ranks along each, where 0 leaves it to the grid.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Grid(patterns::Grid, Py<Team>);

tuples! { Grid:
    /// The number of ranks along each dimension.
    shape,
    /// Whether each dimension wraps round.
    periodic,
    /// This rank's place in the grid.
    coordinates,
}

#[pymethods]
impl Grid {
    #[new]
    #[pyo3(signature = (team, global_shape, periodic = None, shape = None))]
    fn new(
        team: Py<Team>,
        global_shape: &Any<'_>,
        periodic: Option<&Any<'_>>,
        shape: Option<&Any<'_>>,
    ) -> Outcome<Self> {
        let arguments = convert::<Vec<usize>>("global_shape", global_shape).and_then(|global| {
            Ok((
                convert_or("periodic", periodic, vec![false; global.len()])?,
                convert_or("shape", shape, vec![0; global.len()])?,
                global,
            ))
        });
        let (periodic, shape, global) =
            arguments.map_err(|refusal| team.get().refuse_steps("Grid", refusal))?;
        Ok(Self(
            team.get().slowly("Grid", |team| patterns::Grid::with_shape(team, &global, &periodic, &shape))?,
            team,
        ))
    }

    /// This rank's block.
    #[getter]
    fn block(&self) -> Block {
        Block(self.0.block().clone())
    }

    /// The block of `rank`, or `None` if there is no such rank.
    fn block_of(&self, rank: usize) -> Option<Block> {
        self.0.block_of(rank).map(Block)
    }

    /// The rank at `coordinates`, or `None` outside the grid.
    fn rank_at(&self, coordinates: Vec<isize>) -> Option<usize> {
        self.0.rank_at(&coordinates)
    }

    /// The rank that is `offset` places from this one along `dimension`, or `None` outside the grid.
    fn neighbour(&self, dimension: usize, offset: isize) -> Option<usize> {
        self.0.neighbour(dimension, offset)
    }

    /// Makes the team of the ranks that differ from this one only in `dimensions`, such as its row. Collective.
    fn team_along(&self, dimensions: &Any<'_>) -> Outcome<Team> {
        let team = self.1.get();
        let dimensions: Vec<usize> =
            convert("dimensions", dimensions).map_err(|it| team.refuse_steps("team_along", it))?;
        team.slowly("team_along", |team| self.0.team_along(team, &dimensions)).map(|it| team.child(it))
    }

    /// Plans the exchange of `widths[d]` layers of ghost cells in each dimension. Collective.
    ///
    /// It serves `fields` arrays of `dtype` at once, each with `components` elements in a cell.
    #[pyo3(signature = (widths, dtype, *, corners = false, fields = 1, components = 1))]
    fn halo(
        &self,
        widths: &Any<'_>,
        dtype: &Any<'_>,
        corners: bool,
        fields: usize,
        components: usize,
    ) -> Outcome<Halo> {
        let plan = convert::<Vec<usize>>("widths", widths).map(|widths| {
            let shape = self
                .0
                .block()
                .with_ghosts(&widths)
                .map(|block| block.local_shape().into())
                .unwrap_or_default();
            (
                if corners {
                    HaloPlan::with_corners(&self.0, &widths)
                } else {
                    HaloPlan::faces(&self.0, &widths)
                },
                shape,
            )
        });
        Halo::build(self.1.clone_ref(dtype.py()), plan, dtype, [fields, components])
    }
}

/// A planned exchange of ghost cells. Made by `Grid.halo` or `Halo.from_lists`.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Halo {
    /// Only a thread that is in a call of the team takes the lock.
    halo: Mutex<Option<patterns::Halo<u8>>>,
    team: Py<Team>,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Drop for Halo {
    fn drop(&mut self) {
        drop_detached(std::mem::take(&mut self.halo));
    }
}

impl Halo {
    fn build(
        team: Py<Team>,
        plan: Result<(HaloPlan, Vec<usize>), Refusal>,
        dtype: &Any<'_>,
        [fields, components]: [usize; 2],
    ) -> Outcome<Self> {
        let both = plan.and_then(|plan| Ok((plan, dtype_of(dtype)?.1)));
        let ((plan, shape), dtype) = both.map_err(|refusal| team.get().refuse_steps("halo", refusal))?;
        let plan = plan.fields(fields).components(components.saturating_mul(dtype.size));
        let halo = Some(team.get().slowly("halo", |team| plan.build(team))?).into();
        Ok(Self { halo, team, dtype, shape })
    }

    fn run(
        &self,
        (operation, access): (&'static str, Access),
        fields: &Bound<'_, PyTuple>,
        body: impl FnOnce(&mut patterns::Halo<u8>, &unicomm::Team, &[Span]) -> Result<()>,
    ) -> Outcome<()> {
        let (mut arrays, mut spans) = (Vec::new(), Vec::<Span>::new());
        for field in fields {
            let array = local_array(&field, &self.shape, access).map_err(|refusal| refusal.of(operation))?;
            if array.dtype != self.dtype {
                return Err(Refusal(format!(
                    "a field holds {}, but the halo is for {}",
                    array.dtype, self.dtype
                ))
                .of(operation));
            } else if spans.iter().any(|span| span.overlaps(array.span)) {
                return Err(Refusal::from("two fields share memory; pass each once").of(operation));
            }
            spans.push(array.span);
            arrays.push(array);
        }
        let is_long = spans.iter().map(|span| span.len).sum::<usize>() > SHORT;
        self.team.get().enter(operation, (&[], is_long), |team| {
            body(comm_core::internal::lock(&self.halo).as_mut().expect("only a drop takes it"), team, &spans)
        })?;
        Array::finish(fields.py(), &mut arrays).map_err(|refusal| refusal.of(operation))
    }
}

#[pymethods]
impl Halo {
    /// Plans an exchange on a mesh of `cells` local cells, ghosts included. Collective.
    ///
    /// `send` and `receive` map a rank to the cells that go to it, and to those that it fills, in the same order.
    #[staticmethod]
    #[pyo3(signature = (team, cells, dtype, send, receive, *, fields = 1, components = 1))]
    fn from_lists(
        team: Py<Team>,
        cells: usize,
        dtype: &Any<'_>,
        send: &Any<'_>,
        receive: &Any<'_>,
        fields: usize,
        components: usize,
    ) -> Outcome<Self> {
        type Lists = BTreeMap<usize, Vec<usize>>;
        let plan = convert::<Lists>("send", send).and_then(|send| {
            let plan =
                send.iter().fold(HaloPlan::from_lists(cells), |plan, (&rank, cells)| plan.send(rank, cells));
            Ok((
                convert::<Lists>("receive", receive)?
                    .iter()
                    .fold(plan, |plan, (&rank, cells)| plan.receive(rank, cells)),
                vec![cells],
            ))
        });
        Self::build(team, plan, dtype, [fields, components])
    }

    /// Fills the ghost cells of `fields` from the neighbours.
    #[pyo3(signature = (*fields))]
    fn exchange(&self, fields: &Bound<'_, PyTuple>) -> Outcome<()> {
        self.run(("exchange", Access::Write), fields, |halo, team, spans| {
            // SAFETY: `run` holds the arrays, which are writable and apart.
            halo.exchange(team, &mut Vec::from_iter(spans.iter().map(|it| unsafe { it.write() })))
        })
    }

    /// Sends the cells that the neighbours need. The fields may be changed before `finish`.
    #[pyo3(signature = (*fields))]
    fn start(&self, fields: &Bound<'_, PyTuple>) -> Outcome<()> {
        self.run(("start", Access::Read), fields, |halo, team, spans| {
            // SAFETY: `run` holds the arrays.
            halo.start(team, &Vec::from_iter(spans.iter().map(|it| unsafe { it.read() })))
        })
    }

    /// Waits for the neighbours' cells, and puts them in the ghost cells of `fields`.
    #[pyo3(signature = (*fields))]
    fn finish(&self, fields: &Bound<'_, PyTuple>) -> Outcome<()> {
        self.run(("finish", Access::Write), fields, |halo, team, spans| {
            // SAFETY: as in `exchange`.
            halo.finish(team, &mut Vec::from_iter(spans.iter().map(|it| unsafe { it.write() })))
        })
    }
}

impl Team {
    fn on_file(
        &self,
        (operation, access): (&'static str, Access),
        (path, block, array): (&Any<'_>, &Block, &Any<'_>),
        body: impl FnOnce(&unicomm::Team, PathBuf, &npy::Dtype, Span) -> Result<()>,
    ) -> Outcome<()> {
        let arguments = convert("path", path).and_then(|path: PathBuf| {
            let name: String =
                array.py().import("unicomm._operators")?.call_method1("type_in_file", (array,))?.extract()?;
            Ok((
                path,
                name.parse().map_err(|error: unicomm::Error| error.to_string())?,
                local_array(array, block.0.local_shape(), access)?,
            ))
        });
        let py = array.py();
        let (path, dtype, mut array) = arguments.map_err(|refusal| self.refuse_steps(operation, refusal))?;
        self.slowly(operation, |team| body(team, path, &dtype, array.span))?;
        Array::finish(py, [&mut array]).map_err(|refusal| refusal.of(operation))
    }
}

#[pymethods]
impl Team {
    /// Writes a global array as one .npy file, from each rank's `block` of it in `array`. Collective.
    fn write_npy(&self, path: &Any<'_>, block: &Block, array: &Any<'_>) -> Outcome<()> {
        self.on_file(("write_npy", Access::Read), (path, block, array), |team, path, dtype, span| {
            // SAFETY: `on_file` holds the array.
            npy::write_bytes(team, path, &block.0, dtype, unsafe { span.read() })
        })
    }

    /// Fills `array` with this rank's `block` of the array in a .npy file. Collective.
    fn read_npy(&self, path: &Any<'_>, block: &Block, array: &Any<'_>) -> Outcome<()> {
        self.on_file(("read_npy", Access::Write), (path, block, array), |team, path, dtype, span| {
            // SAFETY: `on_file` holds the array, which is writable.
            npy::Reader::open(team, path)?.read_bytes(team, &block.0, dtype, unsafe { span.write() })
        })
    }

    /// The shape and the numpy type of the array in a .npy file. Collective.
    fn describe_npy<'py>(&self, path: &Any<'py>) -> Outcome<(Bound<'py, PyTuple>, Any<'py>)> {
        let py = path.py();
        let path: PathBuf =
            convert("path", path).map_err(|refusal| self.refuse_steps("describe_npy", refusal))?;
        let file = self.slowly("describe_npy", |team| npy::Reader::open(team, path))?;
        Ok((
            PyTuple::new(py, file.shape())?,
            py.import("numpy")?.call_method1("dtype", (file.dtype().to_string(),))?,
        ))
    }
}
