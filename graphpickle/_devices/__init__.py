"""Moving a saved program to another device.

`retarget` is the way in. `survey` finds the devices that a payload uses and `moves` says where each goes. `refusals`
lists what cannot move. `relocation` then changes the devices in the tables, so that tensors are made where they belong,
and after decoding mends the few nodes that name a device (`arguments`, `autocast`, `transfers`) or call one backend's
kernel (`rules`, `translation`, `strides`). What sets a type of device apart is one record in `backends`.
"""
