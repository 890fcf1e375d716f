"""Any order of changes, through two connections, leaves what a plain dictionary would hold."""

import io
import itertools
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from insitu_ros.errors import NameTaken, NoSuchObject
from insitu_ros.store.persistence.archive import CLASH_RULES, export_objects, import_objects
from insitu_ros.store.persistence.database import Database

NAMES = st.sampled_from(["mug", "Mug", "mug (2)", "tasse à café", "a/b'\"<b>", "object_2"])
SEEDS = st.lists(st.integers(0, 30), min_size=1, max_size=3)


class MemoryMachine(RuleBasedStateMachine):
    def __init__(self, make_keyframe, read_contents):
        super().__init__()
        self.make_keyframe = make_keyframe
        self.read_contents = read_contents
        self.exit_stack = ExitStack()
        self.path = Path(self.exit_stack.enter_context(tempfile.TemporaryDirectory()), "objects.db")
        self.database, self.second_database = (self.exit_stack.enter_context(Database(self.path)) for _ in range(2))
        self.objects = {}  # name: (kind, keyframes)
        self.exports = []  # each file, with such a dictionary of its objects

    def teardown(self):
        self.exit_stack.close()

    @rule(name=NAMES, seeds=SEEDS, replace=st.booleans())
    def learn(self, name, seeds, replace):
        keyframes = list(map(self.make_keyframe, seeds))
        self.database.add_keyframes(name, keyframes, replace=replace)
        self.objects[name] = "taught", keyframes if replace else self.objects.get(name, ("", []))[1] + keyframes

    @rule(seeds=SEEDS)
    def discover(self, seeds):
        keyframes = [self.make_keyframe(seed, boxed=True) for seed in seeds]
        name = self.database.add_keyframes(None, keyframes, "discovered").name
        assert name not in self.objects
        self.objects[name] = "discovered", keyframes

    @precondition(lambda self: self.objects)
    @rule(data=st.data())
    def correct(self, data):
        name = data.draw(st.sampled_from(sorted(self.objects)))
        kind, keyframes = self.objects[name]
        negative = self.make_keyframe(99, negative=True)
        self.database.add_keyframes(name, [negative], kind)
        self.objects[name] = kind, [*keyframes, negative]

    @rule(name=NAMES)
    def forget(self, name):
        if self.objects.pop(name, None):
            self.database.delete_object(name)
        else:
            with pytest.raises(NoSuchObject):
                self.database.delete_object(name)

    @rule(data=st.data(), new=NAMES)
    def rename(self, data, new):
        old = data.draw(st.sampled_from([*sorted(self.objects), "nothing"]))
        if old not in self.objects or (new != old and new in self.objects):
            with pytest.raises(NameTaken if old in self.objects else NoSuchObject):
                self.database.rename_object(old, new)
        else:
            self.database.rename_object(old, new)
            self.objects[new] = "taught", self.objects.pop(old)[1]

    @precondition(lambda self: self.objects)
    @rule(data=st.data())
    def export(self, data):
        names = data.draw(st.lists(st.sampled_from(sorted(self.objects)), min_size=1, unique=True))
        export_objects(self.database, file := io.BytesIO(), names)
        self.exports.append((file, {name: self.objects[name] for name in names}))

    @precondition(lambda self: self.exports)
    @rule(data=st.data(), on_clash=st.sampled_from(CLASH_RULES))
    def import_(self, data, on_clash):
        file, exported = data.draw(st.sampled_from(self.exports))
        taught = {name for name, (kind, _) in exported.items() if kind == "taught"}
        clashing = taught & set(self.objects)
        if clashing and on_clash == "refuse":
            with pytest.raises(NameTaken):
                import_objects(self.database, file, on_clash)
            return
        imported_names = [name for name in exported if name not in clashing or on_clash != "skip"]
        for name, new in zip(imported_names, import_objects(self.database, file, on_clash), strict=True):
            kind, keyframes = exported[name]
            if kind == "discovered":
                assert new not in self.objects
            elif name in clashing and on_clash == "rename":
                options = (f"{name} ({number})" for number in itertools.count(2))
                assert new == next(option for option in options if option not in {*self.objects, *taught})
            else:
                assert new == name
                keyframes = self.objects[name][1] + keyframes if name in clashing and on_clash == "merge" else keyframes
            self.objects[new] = kind, keyframes

    @rule()
    def reopen(self):
        self.database.close()
        self.database, self.second_database = self.second_database, self.exit_stack.enter_context(Database(self.path))

    @invariant()
    def matches_the_dictionary(self):
        assert self.read_contents(self.second_database) == self.objects
        positive_counts = {
            name: sum(not keyframe.negative for keyframe in keyframes) for name, (_, keyframes) in self.objects.items()
        }
        assert {entry.name: entry.views for entry in self.database.list_entries()} == positive_counts


def test_the_memory_behaves_as_a_dictionary(make_keyframe, read_contents):
    rules = settings(
        max_examples=40,
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: MemoryMachine(make_keyframe, read_contents), settings=rules)
