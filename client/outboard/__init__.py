"""Outboard's client. docs/reference/python-api.md is its reference."""

# ruff: noqa: F403
from outboard import nn as nn
from outboard import ops as _ops  # noqa: F401  # first: `tensor` and it import each other
from outboard import optim as optim
from outboard import random as random
from outboard.client import Client as Client
from outboard.client import OperatorInfo as OperatorInfo
from outboard.client import connect as connect
from outboard.client import embedded as embedded
from outboard.drawing import Drawing as Drawing
from outboard.function import Function as Function
from outboard.gradient_check import check_gradients as check_gradients
from outboard.jobs import Job as Job
from outboard.models.model import Model as Model
from outboard.modes import *
from outboard.ops.control import *
from outboard.ops.creation import *
from outboard.ops.elementwise import *
from outboard.ops.gradients import *
from outboard.ops.layers import *
from outboard.ops.linear import *
from outboard.ops.reductions import *
from outboard.ops.renorm import *
from outboard.ops.shapes import *
from outboard.ops.sorting import *
from outboard.outcomes import took_effect as took_effect
from outboard.pipeline import Steps as Steps
from outboard.profiling.profile import Profile as Profile
from outboard.tensor import Tensor as Tensor
from outboard.workspace import Workspace as Workspace
from outboard_protocol.errors import *
from outboard_protocol.wire import TensorSpec as TensorSpec
from outboard_protocol.wire import bfloat16 as bfloat16
