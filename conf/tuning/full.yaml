kinds: [full]
