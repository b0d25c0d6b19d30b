"""Runs the table: values, gradients and errors of every operator, through a real server."""

import pytest

from support.table import F32, TABLE, Refusal, Sample, draw, load

load()


def records(keep):
    return pytest.mark.parametrize(
        ("name", "record"),
        [
            pytest.param(name, record, id=f"{name}-{number}")
            for name, entry in TABLE.items()
            for number, record in enumerate(entry)
            if keep(record)
        ],
    )


def test_every_operator_has_samples_and_documentation(client):
    operators = {f"{o.domain}.{o.name}": o for o in client.operators()}
    sampled = {name for name, entry in TABLE.items() if any(isinstance(r, Sample) for r in entry)}
    assert sampled == set(operators)
    assert [name for name, operator in operators.items() if not operator.documentation] == []


@records(lambda record: isinstance(record, Sample))
def test_values(ws, name, record):
    record.check_values(ws, name)


@records(lambda record: isinstance(record, Sample) and record.has_gradient)
def test_gradients(ws, name, record):
    record.check_gradients(ws, name)


@records(lambda record: isinstance(record, Refusal))
def test_refusals(ws, name, record):
    with pytest.raises(record.error, match=record.message):
        ws.function(record.function)(*draw(record.inputs, F32, name))
