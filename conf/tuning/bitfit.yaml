kinds: [bitfit]
