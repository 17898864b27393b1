# @package _global_
defaults:
  - override /model: resnet18

task:
  name: celeba
  kind: images
  public: true
  folder: celeba
  hub: {path: flwrlabs/celeba}
  eval_split: test
  columns: [image]
  attributes: [
    5_o_Clock_Shadow, Arched_Eyebrows, Attractive, Bags_Under_Eyes, Bald, Bangs, Big_Lips, Big_Nose, Black_Hair,
    Blond_Hair, Blurry, Brown_Hair, Bushy_Eyebrows, Chubby, Double_Chin, Eyeglasses, Goatee, Gray_Hair, Heavy_Makeup,
    High_Cheekbones, Male, Mouth_Slightly_Open, Mustache, Narrow_Eyes, No_Beard, Oval_Face, Pale_Skin, Pointy_Nose,
    Receding_Hairline, Rosy_Cheeks, Sideburns, Smiling, Straight_Hair, Wavy_Hair, Wearing_Earrings, Wearing_Hat,
    Wearing_Lipstick, Wearing_Necklace, Wearing_Necktie, Young]
  recipe:  # δ is DP-BiTFiT's, and the rest is our choice
    batch_size: 500
    epochs: 10
    delta: 5.0e-6
    max_norm: 1.0
    function: automatic
    lr: {full: 1.0e-3, bitfit: 8.0e-3, lora: 2.0e-3, last-layer: 8.0e-3}
    nonprivate_lr: {full: 1.0e-4, bitfit: 1.0e-3, lora: 5.0e-4, last-layer: 5.0e-3}
