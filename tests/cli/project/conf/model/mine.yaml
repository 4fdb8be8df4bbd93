_target_: mine.Model
lr: 0.1
die_at: null
note: null
