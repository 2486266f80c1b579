"""The built-in methods, by family. Listing them does not import torch."""

from typing import NamedTuple


class Entry(NamedTuple):
    """A method's class, one line about it, and its `needs` as letters of NEEDS."""

    class_name: str
    about: str
    needs: str = ""


NEEDS = {
    "D": "a batch from each domain",
    "S": "two sources",
    "S3": "three sources",
    "B": "two images per domain",
    "T": "a class token",
    "A": "a backbone with known stages or blocks",
    "H": "second derivatives",
    "M": "at most eight sources",
}

# A method's name is also its module's.
FAMILIES = {
    "Baselines": {
        "erm": Entry("ERM", "Empirical risk minimisation: cross-entropy on the pooled sources"),
        "swad": Entry("SWAD", "ERM with SWAD weight averaging"),
        "ermplusplus": Entry("ERMPlusPlus", "ERM++: the head first, then all, averaged"),
    },
    "Regularisation": {
        "sd": Entry("SD", "Spectral decoupling: penalises large logits"),
        "rsc": Entry("RSC", "Representation self-challenging: masks the most predictive features"),
        "selfreg": Entry("SelfReg", "Contrastive regularisation between images of one class", "B"),
        "sdvit": Entry("SDViT", "Self-distillation from the final logits into a random block", "T"),
        "miro": Entry("MIRO", "Keeps the activations near the pretrained model's", "A"),
        "jigen": Entry("JiGen", "Solves jigsaw puzzles of the images as a second task"),
        "ib_erm": Entry("IBERM", "Information bottleneck: penalises the features' variance", "D B"),
    },
    "Mixing": {
        "mixup": Entry("Mixup", "Mixup between pairs of domains", "D S"),
        "cumix": Entry("CuMix", "Mixes images and features, within and then across domains", "D"),
    },
    "Robust and invariant risks": {
        "groupdro": Entry("GroupDRO", "Upweights the domains with the highest loss", "D"),
        "vrex": Entry("VREx", "Risk extrapolation: penalises the variance of domain losses", "D"),
        "eqrm": Entry("EQRM", "Minimises a quantile of the domain losses", "D S"),
        "rdm": Entry("RDM", "Matches the worst domain's distribution of losses to all", "D S B"),
        "irm": Entry("IRM", "Invariant risk minimisation", "D B"),
        "ib_irm": Entry("IBIRM", "IRM with an information bottleneck", "D B"),
        "trm": Entry("TRM", "Transfer risk: each domain's best head must suit the others", "D S"),
    },
    "Feature alignment": {
        "coral": Entry("CORAL", "Deep CORAL: aligns feature means and covariances", "D B"),
        "mmd": Entry("MMD", "Maximum mean discrepancy: aligns feature distributions", "D"),
        "causirl_coral": Entry("CausIRLCORAL", "CORAL between random mixtures of domains", "D B"),
        "causirl_mmd": Entry("CausIRLMMD", "MMD between random mixtures of domains", "D B"),
        "cad": Entry("CAD", "Contrastive bottleneck: neighbours must be of other domains", "S"),
        "condcad": Entry("CondCAD", "CAD within each class", "S"),
    },
    "Adversarial": {
        "dann": Entry("DANN", "Domain-adversarial training", "S"),
        "cdann": Entry("CDANN", "Class-conditional DANN", "S"),
        "mmld": Entry("MMLD", "DANN on latent domains, found by clustering style", "A"),
        "er": Entry("ER", "Entropy regularisation: DANN, and classifiers for each domain", "D S"),
        "mmdaae": Entry("MMDAAE", "An adversarial autoencoder whose code MMD aligns", "D S"),
        "sagnet": Entry("SagNet", "Style-agnostic networks: separate content and style heads"),
        "transfer": Entry("Transfer", "Evens the domain losses under the worst nearby head", "D S"),
        "urm": Entry("URM", "Uniform risk minimisation: features like uniform noise"),
        "adrmx": Entry("ADRMX", "Subtracts a second backbone's domain features", "S B"),
    },
    "Gradient matching": {
        "fish": Entry("Fish", "A step on each domain in turn, of which a fraction is kept", "D S"),
        "fishr": Entry("Fishr", "Matches the variance of the head's gradients", "D S B"),
        "andmask": Entry("ANDMask", "Keeps the gradients whose signs agree across domains", "D S"),
        "sandmask": Entry("SANDMask", "AND-mask, smoothed by the gradients' variance", "D S"),
        "iga": Entry("IGA", "Penalises the variance of the domains' gradients", "D S H"),
    },
    "Meta-learning": {
        "mldg": Entry("MLDG", "A step on one domain must help another", "D S"),
        "metareg": Entry("MetaReg", "Learns the head's L1 penalty, then trains again", "D S"),
        "masf": Entry("MASF", "After a step, class confusions must agree across domains", "D S"),
        "epifcr": Entry("EpiFCR", "Trains backbone and head with other domains' ones", "D S M"),
        "dadg": Entry("DADG", "Confuses two domains, learns them, and checks on a third", "D S3"),
        "mdsdi": Entry("MDSDI", "Domain-specific and domain-invariant backbones", "D S"),
    },
    "Domain-specific inference": {
        "mtl": Entry("MTL", "Marginal transfer: the head also sees the mean feature", "D"),
        "arm": Entry("ARM", "Adaptive risk minimisation: a context channel from the batch", "D"),
        "dsam": Entry("DSAM", "A branch beside the backbone for each source; they vote", "A M"),
    },
}
BUILT_IN = {name: entry for family in FAMILIES.values() for name, entry in family.items()}
