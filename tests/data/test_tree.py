from pipeline.data.tree import flatten, is_tree, unflatten


def test_paths_describe_a_tree():
    tree = {"a": (1, {"b": 2, "0": 3}), "c": [4]}
    assert unflatten(flatten(tree)) == tree
    assert is_tree(flatten(tree))
    assert not any(map(is_tree, [[("a",), ("a", "b")], [("a", 0), ("a", "b")], [("a", 1)], [(0,)]]))
