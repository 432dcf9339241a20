"""Global concurrency limits: the scheduler in charge of placement divides each among sidecars.

A sidecar is allowed a number of permits for each limit, and starts work only while every limit
that applies has one free. It reuses them without asking, so a limit that is not reached costs no
round trip. The scheduler charges each sidecar with the most that it can have in flight: a lower
allowance counts only once it is acknowledged and the work above it has ended. The charges for a
limit never add up to more than its effective value.

A rate limit is divided in the same way, as one permit for each hand-over in its period. Sidecars
turn those permits into tokens, so the scheduler keeps no time for them.

Nothing is stored. Sidecars declare what they hold with every heartbeat, and a new leader raises no
allowance until a whole lease has passed and every live sidecar has answered it.
"""
