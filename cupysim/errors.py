"""What the simulator raises."""


class KernelFault(RuntimeError):
    """Device work that a card would refuse, or on which it could crash, hang or give a wrong answer."""


class PtxError(KernelFault):
    """PTX that is malformed, or that uses something the simulator lacks."""
