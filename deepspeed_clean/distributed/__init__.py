"""All that involves another rank: agreement, collectives, hosts and process groups. Each wait has a deadline."""

from .agreement import RankAgreement
from .deadlines import DEFAULT_TIMEOUT, GRACE, SHORT_WAIT, log, poll, seconds_in
