"""Price a European call option by simulation, and get its Greeks as gradients of the estimate.

It uses the server at OUTBOARD_ADDRESS, or else starts a private one.
"""

import math
import os
import secrets
from statistics import NormalDist

import numpy as np

import outboard as ob

PATHS, BATCHES = 100_000, 40
STRIKE = 105.0
SPOT, VOLATILITY, RATE, YEARS = 100.0, 0.2, 0.05, 1.0


def simulate(
    spot: ob.Tensor, volatility: ob.Tensor, rate: ob.Tensor, years: ob.Tensor
) -> dict[str, ob.Tensor]:
    """Each call draws new paths on the device, and only five numbers come back."""
    drift = (rate - volatility**2 / 2) * years
    log_return = ob.random.normal(PATHS, drift, volatility * ob.sqrt(years), seed=0)
    payoff = ob.maximum(spot * ob.exp(log_return) - STRIKE, 0)
    price = ob.exp(-rate * years) * payoff.mean()
    greeks = ob.grad(price, {"delta": spot, "vega": volatility, "rho": rate, "theta": years})
    return {"price": price, **greeks, "theta": -greeks["theta"]}  # time left falls as time passes


def black_scholes(spot: float, volatility: float, rate: float, years: float) -> dict[str, float]:
    normal = NormalDist()
    spread = volatility * math.sqrt(years)
    d = (math.log(spot / STRIKE) + rate * years) / spread + spread / 2
    cost = STRIKE * math.exp(-rate * years) * normal.cdf(d - spread)
    vega = spot * normal.pdf(d) * math.sqrt(years)
    return {
        "price": spot * normal.cdf(d) - cost,
        "delta": normal.cdf(d),
        "vega": vega,
        "rho": years * cost,
        "theta": -vega * volatility / (2 * years) - rate * cost,
    }


def main() -> None:
    market = (SPOT, VOLATILITY, RATE, YEARS)
    with ob.connect() if os.environ.get("OUTBOARD_ADDRESS") else ob.embedded() as client:
        ws = client.workspace(f"monte-carlo-{secrets.token_hex(4)}")  # clear of anyone else's work
        try:
            batches = list(ws.function(simulate).map([market] * BATCHES))
        finally:
            client.delete_workspace(ws.name)
    print(f"{PATHS * BATCHES:,} paths, with standard errors:")
    for name, exact in black_scholes(*market).items():
        estimates = np.array([batch[name] for batch in batches])
        error = estimates.std(ddof=1) / math.sqrt(BATCHES)
        print(f"{name:6}{estimates.mean():9.4f} +- {error:.4f}   exact {exact:8.4f}")


if __name__ == "__main__":
    main()
