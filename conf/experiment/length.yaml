# @package _global_
# Time, memory and FLOPs against sequence length and image size.
common:
  ways: clipping=bookkeeping,materialize
  text: model=roberta-base model.shape.num_hidden_layers=1 model.shape.vocab_size=1024 batch_size=4 seq_len=32,128,512 steps=3
  images: model=resnet18 model.batch_norm=group batch_size=4 image_size=32,64,128 steps=3
  paper_text: model=roberta-base batch_size=20 seq_len=32,64,128,256,512 precision=bf16
  paper_images: model=resnet50 model.batch_norm=group batch_size=200 image_size=32,64,128,256,512 precision=bf16
quick:
  minutes: 2
  sweeps:
    - ${common.text} mech=bitfit
    - ${common.text} ${common.ways}
    - ${common.images} mech=bitfit
    - ${common.images} ${common.ways}
paper:
  minutes: 15
  sweeps:
    - ${common.paper_text} mech=bitfit
    - ${common.paper_text} ${common.ways}
    - ${common.paper_images} mech=bitfit
    - ${common.paper_images} ${common.ways}
