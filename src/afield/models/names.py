"""The backbones that afield defines or recommends. Listing them does not import torch."""

from afield.models.spec import Architecture

OWN_ARCHITECTURES = {
    "t2t_vit_t_14": Architecture("t2t", {"performer": False}),
    "t2t_vit_14": Architecture("t2t", {"performer": True}),
    "resnet18_ibn_b": Architecture("ibn", {"depth": 18}),
    "resnet50_ibn_b": Architecture("ibn", {"depth": 50}),
    "alexnet": Architecture("alexnet"),
    "vit_micro": Architecture(
        "vit", {"width": 64, "depth": 4, "heads": 2, "mlp_width": 128, "patch_size": 8}
    ),
}
CONVTRAN_TRUNKS = {
    "restran18": "resnet18_ibn_b",
    "restran50": "resnet50_ibn_b",
    "alextran": "alexnet",
}
CONVTRAN_PREFIX = "convtran:"

BACKBONES = {
    "facebook/dinov2-small": "DINOv2 ViT-S/14, self-supervised on 142M images (the default)",
    "facebook/dinov2-base": "DINOv2 ViT-B/14, on the same images",
    "deit_small_patch16_224.fb_in1k": "DeiT-Small, ImageNet-1k (TFS-ViT's)",
    "t2t_vit_t_14": "T2T-ViT-14 with a transformer tokeniser, ImageNet-1k (TFS-ViT's)",
    "t2t_vit_14": "T2T-ViT-14 with a performer tokeniser, ImageNet-1k",
    "restran18": "ConvTran on resnet18_ibn_b",
    "restran50": "ConvTran on resnet50_ibn_b",
    "alextran": "ConvTran on alexnet",
    "resnet18_ibn_b": "ResNet-18 with IBN-b, ImageNet-1k",
    "resnet50_ibn_b": "ResNet-50 with IBN-b, ImageNet-1k",
    "resnet50.tv_in1k": "torchvision's first ResNet-50, ImageNet-1k (DomainBed's paper's)",
    "alexnet": "torchvision's AlexNet, ImageNet-1k",
    "vit_micro": "A ViT of 0.15M parameters for 32 pixels, never pretrained (the demo's)",
}
BACKBONE_PATTERNS = {
    "convtran:NAME": "ConvTran on any timm CNN",
    "NAME": "Any timm model, such as resnet18.a1_in1k or swin_tiny_patch4_window7_224",
    "OWNER/NAME or FOLDER": "A timm or transformers model, on the Hub or saved in a folder",
}
