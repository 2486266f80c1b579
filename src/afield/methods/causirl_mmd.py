"""CausIRL (Chevalley et al., 2022) with MMD's distance in place of CORAL's."""

from afield.methods.causirl_coral import CausIRLCORAL
from afield.methods.mmd import MMD


class CausIRLMMD(CausIRLCORAL):
    distance = staticmethod(MMD.distance)
