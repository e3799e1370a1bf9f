"""A new release of Megatron cannot add a setting that reloom has not sorted."""

import functools

from reloom.layouts.megatron.settings.args import MAPPED
from reloom.layouts.megatron.settings.forks import KNOWN, may_bear_on_arithmetic, unknown_settings
from reloom.layouts.megatron.settings.harmless import HARMLESS
from reloom.layouts.megatron.settings.refused import require_neutral
from tests.frameworks.megatron.judge import megatron_fields

fields = functools.cache(megatron_fields)


def test_every_field_of_the_config_classes_is_mapped_harmless_or_refused():
    classes = {name: own for name, own in fields().items() if name not in ("args", "parser")}
    assert len(classes["MLATransformerConfig"]) > 400
    assert sorted({field for own in classes.values() for field in own} - KNOWN) == []


def test_no_harmless_setting_is_also_mapped():
    assert set() == HARMLESS & MAPPED


def test_no_argument_of_the_parser_is_taken_for_a_forks():
    assert [name for name in fields()["args"] if name not in KNOWN and may_bear_on_arithmetic(name)] == []


def test_the_defaults_are_not_refused():
    args = fields()["args"] | {"num_experts": 4}
    require_neutral(args)
    assert unknown_settings(args) == []
