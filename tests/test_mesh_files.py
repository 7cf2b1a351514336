"""`Mesh.from_file` on meshes as people save them."""

import meshio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_reference import boxes, lattice, on_walls, simplices
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_ino as ino
from numpyro_ino.domains.mesh.cells import outer_facets

X = np.linspace(0, 1, 3)
# The corners that each further node lies between, in VTK's order.
BETWEEN = {
    "line": "01",
    "triangle": "01 12 20",
    "quad": "01 12 23 30 0123",
    "tetra": "01 12 20 03 13 23",
    "pyramid": "01 12 23 30 04 14 24 34 0123",
    "wedge": "01 12 20 34 45 53 03 14 25 0143 1254 2035",
    "hexahedron": "01 12 23 30 45 56 67 74 04 15 26 37 0374 1265 0154 3267 0123 4567 01234567",
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")

    def write_and_read(points, blocks, name="a.vtu", **options):
        with pytest.MonkeyPatch.context() as patch:
            for kind in ("wedge15", "pyramid13"):
                patch.setitem(meshio._mesh.topological_dimension, kind, 3)
            patch.setitem(meshio._vtk_common.meshio_to_vtk_type, "pyramid14", 74)
            padded = np.pad(points, ((0, 0), (0, 3 - np.shape(points)[1])))
            meshio.write_points_cells(folder / name, padded, blocks)
        return ino.Mesh.from_file(folder / name, **options)

    return write_and_read


def mixed(dimension):
    """The unit interval, square or cube, in cells of every shape, as their corners' positions."""
    points, cells = boxes(*[X] * dimension)
    box = points[cells]
    if dimension == 1:
        return {"line": box}
    if dimension == 2:
        return {"quad": box[1:], "triangle": box[0, [(0, 1, 2), (0, 2, 3)]]}
    faces = [(0, 1, 2, 3), (4, 5, 6, 7), (0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (3, 0, 4, 7)]
    pyramids = np.r_[box[7], [box[7].mean(0)]][np.c_[faces, [8] * 6]]
    return {
        "hexahedron": box[2:7],
        "wedge": box[:2, [(0, 1, 2, 4, 5, 6), (0, 2, 3, 4, 6, 7)]].reshape(-1, 6, 3),
        "pyramid": pyramids[[0, 2, 3, 4, 5]],
        "tetra": pyramids[1, [(0, 1, 2, 4), (0, 2, 3, 4)]],
    }


def numbered(shapes, widest, rng):
    """Points and blocks, with a node between each group of up to `widest` corners."""
    nodes = {}
    for shape, corners in shapes.items():
        groups = [list(map(int, x)) for x in BETWEEN[shape].split() if len(x) <= widest]
        own = np.concatenate([corners, *(corners[:, x].mean(1, keepdims=True) for x in groups)], 1)
        nodes[shape + str(own.shape[1]) * bool(groups)] = own
    rows = [x.reshape(-1, x.shape[-1]) for x in nodes.values()]
    points, inverse = np.unique(np.concatenate(rows), axis=0, return_inverse=True)
    order = rng.permutation(len(points))
    indices = np.split(order.argsort()[inverse.ravel()], np.cumsum([len(x) for x in rows]))
    blocks = zip(nodes.items(), indices, strict=False)
    return points[order], [(kind, x.reshape(own.shape[:2])) for (kind, own), x in blocks]


@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("widest", [1, 2, 8], ids=["linear", "serendipity", "complete"])
@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_mixed_cells_are_split_conformingly_on_their_own_nodes(read, dimension, widest, seed):
    rng, shapes = np.random.default_rng(seed), mixed(dimension)
    points, blocks = numbered(shapes, widest, rng)
    walls = on_walls(points)
    moved = points + rng.uniform(-0.01, 0.01, points.shape) * ~walls[:, None]
    mesh = read(moved, blocks, fixed="boundary")
    assert_array_equal(mesh.points[:, :dimension], moved)
    assert_array_equal(np.unique(outer_facets(mesh.cells)), np.flatnonzero(walls))
    assert_array_equal(mesh.fixed, walls)
    assert_allclose(mesh.volume, 1)
    assert_allclose((mesh.stiffness @ moved)[~walls], 0, atol=1e-10)  # The patch test.


def test_further_nodes_may_come_in_any_order(read):
    points, ((kind, cells),) = numbered(
        {"hexahedron": mixed(3)["hexahedron"]}, 8, np.random.default_rng(0)
    )
    shuffled = cells[:, np.r_[:8, 8 + np.random.default_rng(0).permutation(19)]]
    assert read(points, [(kind, shuffled)]) == read(points, [(kind, cells)])
    assert_allclose(read([[0.0], [1], [2]], [("line3", [(0, 1, 2)])]).weights, [0.5, 1, 0.5])


@pytest.mark.parametrize("turn", range(4))
def test_concave_cells_have_their_own_size(read, turn):
    dart = np.roll([(2, 0), (0.5, 0.5), (0, 2), (0, 0)], turn, axis=0)
    assert_allclose(read(dart, [("quad", [range(4)])]).volume, 1)
    prism = np.c_[np.r_[dart, dart], np.repeat([0, 3], 4)]
    assert_allclose(read(prism, [("hexahedron", [range(8)])]).volume, 3)


def test_collapsed_cells_and_cells_of_a_higher_order(read):
    cube, _ = boxes([0, 1], [0, 1], [0, 1])
    wedge = read(cube[:6], [("hexahedron", [(0, 4, 2, 2, 1, 5, 3, 3)])])
    assert_allclose(wedge.volume, 0.5)
    with pytest.raises(ValueError, match=r"LAGRANGE_TRIANGLE with 10 nodes.*point cloud"):
        read(lattice(range(5), range(2)), [("VTK_LAGRANGE_TRIANGLE", [range(10)])])


def test_cell_values_are_in_the_files_order(read):
    points, quads = boxes([0, 1, 2, 3], [0, 1])
    halves = quads[1, [(0, 1, 2), (0, 2, 3)]]
    blocks = [("quad", quads[2:]), ("line", [(0, 1)]), ("triangle", halves), ("quad", quads[:1])]
    mesh, values = read(points, blocks), np.array([[30, np.nan, 20, 20, 10]])
    for given_values in (values, np.delete(values, 1, axis=1)):
        nodal = mesh.cells_to_nodes(given_values)[0]
        assert_allclose([*nodal[[0, 1, 6, 7]], nodal @ mesh.weights], [10, 10, 30, 30, 60])
    with pytest.raises(ValueError, match="4 or 5 or 6 cells"):
        mesh.cells_to_nodes(np.ones((1, 7)))


@pytest.mark.parametrize("name", ["a.vtu", "a.stl"])
@pytest.mark.parametrize("noise", [0, 1e-7])
def test_each_cell_may_have_its_own_nodes(read, name, noise):
    points, cells = simplices(X, np.linspace(0, 1, 4))
    apart = points[cells.ravel()] + noise * np.random.default_rng(0).random((cells.size, 2))
    mesh = read(apart, [("triangle", np.arange(cells.size).reshape(-1, 3))], name, fixed="boundary")
    assert (mesh.size, mesh.free.sum(), round(mesh.volume, 5)) == (12, 2, 1)
    if name == "a.vtu":
        assert_array_equal(apart[mesh.file_nodes], mesh.points[:, :2])
        with pytest.raises(ValueError, match="file_nodes"):
            mesh.interpolate(apart.T, mesh)


def test_blocks_are_joined_but_a_crack_is_not_closed_unasked(read):
    (a, left), (b, right) = boxes([0, 0.1, 0.3], X), boxes([0.1 + 0.2, 1], X)
    blocks = [("quad", np.r_[left, right + len(a)])]
    assert read(np.r_[a, b], blocks, fixed="boundary").free.sum() == 2
    points, cells = boxes(X, X)
    cells[0][cells[0] == 3] = 9
    cracked = np.r_[points, points[3:4]], [("quad", cells)]
    with pytest.raises(ValueError, match=r"node 9.*merge=True"):
        read(*cracked)
    assert_array_equal(read(*cracked, merge=True).file_nodes, range(9))


def test_a_time_series(tmp_path, monkeypatch):
    points, cells = simplices(X, X)
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        with meshio.xdmf.TimeSeriesWriter("steps.xdmf") as writer:
            writer.write_points_cells(points, [("triangle", cells)])
            writer.write_data(0.0, point_data={"u": points[:, 0]})
    assert ino.Mesh.from_file(tmp_path / "steps.xdmf") == ino.Mesh(points, cells)


# One square, whose side y = 0 is "wall" and whose side x = 1 is "outlet". Its face is in no group.
NAMES = '$PhysicalNames|2|1 1 "wall"|1 2 "outlet"|$EndPhysicalNames'
NAMED = {
    "new.msh": f"$MeshFormat|4.1 0 8|$EndMeshFormat|{NAMES}|$Entities|0 2 1 0|1 0 0 0 1 0 0 1 1 0|"
    "2 1 0 0 1 1 0 1 2 0|1 0 0 0 1 1 0 0 0|$EndEntities|$Nodes|1 5 1 5|2 1 0 5|1|2|3|4|5|9 9 0|"
    "0 0 0|1 0 0|1 1 0|0 1 0|$EndNodes|$Elements|3 3 1 3|1 1 1 1|1 2 3|1 2 1 1|2 3 4|2 1 3 1|"
    "3 2 3 4 5|$EndElements",
    "old.msh": f"$MeshFormat|2.2 0 8|$EndMeshFormat|{NAMES}|$Nodes|5|1 9 9 0|2 0 0 0|3 1 0 0|"
    "4 1 1 0|5 0 1 0|$EndNodes|$Elements|3|1 1 2 1 1 2 3|2 1 2 2 2 3 4|3 3 2 1 1 2 3 4 5|"
    "$EndElements",
    "job.inp": "*Node|1,9,9|2,0,0|3,1,0|4,1,1|5,0,1|*Element, type=CPE4R|1,2,3,4,5|"
    "*Element, type=T2D2, elset=outlet|2,3,4|*Nset, nset=wall|2,3",
}


@pytest.mark.parametrize("name", NAMED)
def test_groups_are_fixed_by_name(tmp_path, name):
    (path := tmp_path / name).write_text(NAMED[name].replace("|", "\n") + "\n")

    def fixed(names):
        return np.flatnonzero(
            ino.Mesh.from_file(path, fixed=names, drop_unused=True).fixed
        ).tolist()

    assert (fixed("wall"), fixed(["outlet"]), fixed(("wall", "outlet"))) == (
        [0, 1],
        [1, 2],
        [0, 1, 2],
    )
    with pytest.raises(ValueError, match=r"'inlet'.*\['outlet', 'wall'\]"):
        fixed("inlet")


def test_a_group_that_is_called_boundary(tmp_path):
    points, cells = boxes(X, X)
    nodes = "".join(f"{k + 1},{x},{y}\n" for k, (x, y) in enumerate(points))
    quads = "".join(f"{k + 1},{','.join(map(str, x + 1))}\n" for k, x in enumerate(cells))
    path = tmp_path / "job.inp"
    path.write_text(f"*Node\n{nodes}*Element, type=S4\n{quads}*Nset, nset=boundary\n1,2,3\n")
    assert ino.Mesh.from_file(path, fixed=["boundary"]).fixed.sum() == 3
    with pytest.raises(ValueError, match="not the whole boundary"):
        ino.Mesh.from_file(path, fixed="boundary")


def test_a_refined_hexahedron_has_no_inner_boundary(read):
    coarse, cells = boxes([0, 0.5, 1, 1.5], *[[0, 0.5, 1, 1.5]] * 2)
    fine, children = boxes(*[[0.5, 0.75, 1]] * 3)
    points, new = np.unique(np.r_[coarse, fine], axis=0, return_inverse=True)
    cells = new.ravel()[np.r_[np.delete(cells, 13, axis=0), children + len(coarse)]]
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(len(points))
        mesh = read(points[order], [("hexahedron", order.argsort()[cells])], fixed="boundary")
        assert_array_equal(mesh.fixed, on_walls(mesh.points))
        assert_allclose(mesh.volume, 1.5**3)


def test_warped_hexahedra_with_their_own_nodes_agree_on_their_faces(read):
    rng, (points, cells) = np.random.default_rng(0), boxes(*[range(4)] * 3)
    points += rng.uniform(-0.2, 0.2, points.shape) * ~on_walls(points)[:, None]
    own = rng.permutation(cells.size)
    mesh = read(points[cells.ravel()][own], [("hexahedron", own.argsort().reshape(-1, 8))])
    assert_array_equal(np.unique(outer_facets(mesh.cells)), np.flatnonzero(on_walls(mesh.points)))
    assert_allclose(mesh.volume, 27)


def test_a_thin_twisted_shell_in_any_order(read):
    box, cells = boxes([0, 1, 2], np.linspace(0, 1, 6), np.linspace(0, 1, 6))
    points = np.c_[box[:, 1:], 1e-4 * box[:, 0] + box[:, 1] * box[:, 2] / 3]
    order = np.random.default_rng(0).permutation(len(points))
    mesh = read(points[order], [("hexahedron", order.argsort()[cells])], fixed="boundary")
    assert_array_equal(mesh.fixed, on_walls(box[order]))
    assert_allclose(mesh.volume, 2e-4)


@pytest.mark.parametrize("precision", [np.float32, float])
def test_blocks_in_text_of_six_digits_are_joined(read, precision):
    (a, left), (b, right) = boxes(X, X), boxes(X + 1, np.linspace(0, 1, 9))
    exact = np.r_[a, b] @ [[0.8, 0.6], [-0.6, 0.8]] * 1.2345678 + 1
    points = np.vectorize(lambda x: precision(f"{x:g}"))(exact).astype(precision)
    mesh = read(points, [("quad", np.r_[left, right + len(a)])], fixed="boundary")
    assert_array_equal(mesh.fixed, on_walls(np.r_[a, b][mesh.file_nodes]))


def test_abaqus_blocks_and_sets_add_up_and_parts_are_refused(tmp_path):
    def read_back(text, fixed=None):
        (path := tmp_path / "job.inp").write_text(text.replace("|", "\n") + "\n")
        return ino.Mesh.from_file(path, fixed=fixed, drop_unused=True)

    square = "*Node|1,0,0|2,1,0|*Node|3,1,1|4,0,1|*Element, type=S4|1,1,2,3,4|"
    job = f"{square}*Node|9,5,5,0|*Nset, nset=a|1|*Nset, nset=a|3|*Nset, nset=b|2|*Nset, nset=b|a"
    assert_array_equal(read_back(job, "a").fixed, [1, 0, 1, 0])
    with pytest.raises(ValueError, match="no group or set 'b'"):
        read_back(job, "b")
    for parts in (square * 2, square + "*Instance, name=a|*Instance, name=b"):
        with pytest.raises(ValueError, match="several parts"):
            read_back(parts)


def test_xdmf_with_times_and_tags_is_read_and_blocks_are_refused(tmp_path):
    def item(kind, shape, values):
        return f'<DataItem Format="XML" DataType="{kind}" Dimensions="{shape}">{values}</DataItem>'

    def read_back(grids):
        (path := tmp_path / "a.xmf").write_text(f"<Xdmf><Domain>{grids}</Domain></Xdmf>")
        return ino.Mesh.from_file(path)

    cells = f'<Topology TopologyType="Triangle">{item("Int", "1 3", "0 1 2")}</Topology>'
    points = f"<Geometry>{item('Float', '3 3', '0 0 0 1 0 0 0 1 0')}</Geometry>"
    grid = f'<Grid><Time Value="0"/>{cells}{points}</Grid>'
    series, moved = (
        f'<Grid CollectionType="Temporal">{grid * 2}</Grid>',
        grid.replace("0 1 0<", "0 2 0<"),
    )
    for grids in (grid, series * 2, f"{grid}<Grid>{cells}</Grid>"):
        assert_allclose(read_back(grids).volume, 0.5)
    for grids in (grid + moved, f"<Grid>{grid * 2}</Grid>"):
        with pytest.raises(ValueError, match="several meshes"):
            read_back(grids)
