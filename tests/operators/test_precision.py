"""Results too small for the table, whose tolerances follow the largest magnitude."""

import numpy as np

import outboard as ob


def test_a_confident_prediction_keeps_its_small_loss(ws):
    loss = ws.function(ob.cross_entropy)(np.float32([[0, -30, -30]]), np.int64([0]))
    np.testing.assert_allclose(loss, 2 * np.exp(-30), rtol=1e-5)


def test_tied_maxima_share_the_probability(ws):
    result = ws.function(ob.log_softmax)(np.float32([5, 5, 5, -np.inf]))
    np.testing.assert_allclose(result, [*[-np.log(3)] * 3, -np.inf], rtol=1e-6)
