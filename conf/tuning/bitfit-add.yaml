kinds: [bitfit-add]
