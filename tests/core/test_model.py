"""The pure core, driven through random histories. The checks use the model's own books."""

import itertools
import json

from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpusession._core import queue, turns
from gpusession._core.accounting import rooms
from gpusession._core.load import bar
from gpusession._core.model import (
    Card,
    Holder,
    Lease,
    Limit,
    Load,
    Offer,
    Part,
    Process,
    Reading,
    Snapshot,
    Waiter,
    Want,
)
from gpusession._core.policy import Policy, Reservation
from gpusession._core.sizes import GiB, Size
from gpusession._ledger import records

CAPACITY = {"GPU-a": 16 * GiB, "GPU-b": 16 * GiB, "GPU-c": 32 * GiB}
#: These fit in half of any card.
SMALL = [*(Size(share=s) for s in (0.1, 0.25, 0.5)), Size(nbytes=2 * GiB), Size(nbytes=7 * GiB)]
SIZES = st.sampled_from([Size(), *SMALL, Size(share=1.0), Size(nbytes=15 * GiB)])
GPUS = st.sampled_from(list(CAPACITY))
LOADS = st.sampled_from([None, Load(0.1, 0.2, 10), Load(0.9, 1, 1000)])
#: Every request of this model is within the limit.
POLICY = Policy(2, {}, (Reservation((2,), ("user1",)),))
PICK = st.integers(0, 99)


def pick(items, number):
    return list(items)[number % len(items)]


class Server(RuleBasedStateMachine):
    @initialize(blind=st.booleans(), policy=st.sampled_from([None, POLICY]))
    def start(self, blind, policy):
        self.blind, self.policy = blind, policy
        self.clock = itertools.count(10**6, 10**6)
        self.leases, self.waiters, self.use = {}, {}, {}
        self.outsiders = dict.fromkeys(CAPACITY, 0)
        #: What dead holders have not yet given back.
        self.dying = []

    def used(self, uuid):
        dying = sum(use.get(uuid, 0) for _, use in self.dying)
        return self.outsiders[uuid] + dying + sum(use.get(uuid, 0) for use in self.use.values())

    def committed(self, uuid):
        leases = [lease for lease in self.leases.values() if uuid in lease.parts]
        unspent = sum(max(0, e.parts[uuid].budget - self.use[e.id].get(uuid, 0)) for e in leases)
        return self.used(uuid) + unspent

    def held(self, user):
        """In GPUs' worth, as the limit counts it."""
        own = [e for e in self.leases.values() if e.holder.uid == user]
        return sum(
            e.size.share or (1 if e.size.whole else part.budget / CAPACITY[uuid])
            for e in own
            for uuid, part in e.parts.items()
            if not (e.low and (e.offer or e.parkable)) and (user, uuid) != (1, "GPU-c")
        )

    def is_open(self, uuid):
        return not self.outsiders[uuid] and not (self.policy and uuid == "GPU-c")

    def is_reserved_against(self, waiter):
        """Whether the reservation leaves it too few GPUs for good."""
        want = waiter.want
        is_exempt = waiter.holder.uid == 1 or (want.low and want.parkable) or want.returning
        return bool(self.policy) and not is_exempt and len(set(want.gpus) - {"GPU-c"}) < want.count

    def verdicts(self):
        return queue.decide(self.snapshot(), lambda a, b: 2)

    def snapshot(self):
        readings = []
        for index, (uuid, total) in enumerate(CAPACITY.items()):
            listed = [
                Process(1, use[uuid], lease=id) for id, use in self.use.items() if uuid in use
            ]
            listed += [Process(2, self.outsiders[uuid])] * bool(self.outsiders[uuid])
            processes = () if self.blind else tuple(listed)
            card = Card(index, uuid, "model", memory=total)
            readings.append(
                Reading(card, total, 0, self.used(uuid), "shared", processes, not self.blind)
            )
        gone = tuple(lease for lease, _ in self.dying)
        snapshot = Snapshot(
            tuple(readings), tuple(self.leases.values()), tuple(self.waiters.values()), gone
        )
        return snapshot._replace(cards=[r.card for r in readings], policy=self.policy)

    def take_turns(self):
        for id, turn in turns.new_turns(self.snapshot(), next(self.clock)).items():
            assert turn >= self.waiters[id].arrival
            self.waiters[id] = self.waiters[id]._replace(turn=turn)
        assert not turns.new_turns(self.snapshot(), next(self.clock))

    def join(self, user, want):
        now = next(self.clock)
        self.waiters[str(now)] = Waiter(
            str(now), Holder(now, f"user{user}", user, True), want, now, now
        )
        return str(now)

    def serve(self, id, verdict):
        waiter = self.waiters.pop(id)
        want, now = waiter.want, next(self.clock)
        old = self.leases.get(want.replaces)
        id = want.replaces or id
        before = {uuid: self.committed(uuid) for uuid in verdict.grant}
        held_before = self.held(waiter.holder.uid)
        use = self.use.setdefault(id, {})
        parts = {
            u: Part(b, use.get(u, 0), verdict.rooms[u].outsiders) for u, b in verdict.grant.items()
        }
        since = old.since if old else now
        size = verdict.size_for(want)
        self.leases[id] = want.as_lease(Lease(id, waiter.holder, parts, size, since, now))
        for later in queue.sent_back(list(self.waiters.values()), waiter):
            self.waiters[later.id] = later._replace(turn=now)

        if self.policy:
            assert self.held(waiter.holder.uid) <= max(2.001, held_before)
            if "GPU-c" in parts and not old:
                assert waiter.holder.uid == 1 or (want.low and want.parkable)
        assert len(parts) == want.count
        assert set(parts) <= set(want.gpus)
        for uuid, part in parts.items():  # Promise 1.
            assert self.committed(uuid) <= max(CAPACITY[uuid], before[uuid])
            assert size.nbytes in (None, part.budget)
            assert want.least <= part.budget <= (want.size.nbytes or CAPACITY[uuid])
            company = [e for e in self.leases.values() if uuid in e.parts and e.id != id]
            assert not any(other.size.whole for other in company)
            assert not (size.whole and (company or self.outsiders[uuid]))
            if want.low and not old:
                working = [e for e in company if e.working and not e.low]
                loads = [e.load for e in [self.leases[id], *working]]
                assert not working or (all(loads) and sum(x.while_working for x in loads) <= 0.5)
            if want.auto:
                own = [e for e in company if e.auto and e.holder.uid == waiter.holder.uid]
                assert sum(e.load.share for e in own if e.load and not e.low) < 1.7
            if want.limits:
                ours = [e.parts[uuid].budget for e in company if e.limits == want.limits]
                assert sum(ours) + part.budget <= CAPACITY[uuid] // 2

    def serve_all(self):
        while granted := [(id, v) for id, v in self.verdicts().items() if v.grant]:
            self.serve(*granted[-1])  # The last: those ahead of it must not lose by waking late.

    @rule(
        user=st.integers(0, 2),
        size=SIZES,
        gpus=st.lists(GPUS, min_size=1, unique=True),
        count=st.integers(1, 2),
        policy=st.sampled_from(["spread", "pack", "order"]),
        low=st.booleans(),
        has_shards=st.booleans(),
        takes_less=st.sampled_from([None, None, "at once", "if no lease is in the way"]),
        auto=st.booleans(),
        load=LOADS,
    )
    def arrive(self, user, size, gpus, count, policy, low, has_shards, takes_less, auto, load):
        want = Want(size, min(count, len(gpus)), tuple(gpus), policy, low=low)
        want = want._replace(auto=auto, load=load, parkable=low and want.count == 1)
        if has_shards and size in SMALL:
            half = (Limit(uuid, Size(share=0.5), f"job {user}") for uuid in CAPACITY)
            want = want._replace(limits=tuple(half))
        if takes_less and size.share is None:
            want = want._replace(least=GiB, waits_for_leases=takes_less != "at once")
        self.join(user, want)

    @rule(which=PICK)
    def grant(self, which):
        granted = [(id, verdict) for id, verdict in self.verdicts().items() if verdict.grant]
        if granted:
            self.serve(*pick(granted, which))

    @precondition(lambda self: self.leases)
    @rule(which=PICK, fraction=st.sampled_from([0.1, 0.5, 1.0, 1.3]))
    def grow(self, which, fraction):
        lease = pick(self.leases.values(), which)
        # Unseen, an overrun hides as a late outsider does.
        fraction = min(fraction, 1) if self.blind else fraction
        for uuid, part in lease.parts.items():
            room = CAPACITY[uuid] - self.used(uuid) + self.use[lease.id].get(uuid, 0)
            self.use[lease.id][uuid] = min(int(part.budget * fraction), room)

    @precondition(lambda self: self.leases)
    @rule(which=PICK, size=SIZES)
    def resize(self, which, size):
        lease = pick(self.leases.values(), which)
        want = Want(size, len(lease.parts), tuple(lease.parts), "order", None, lease.id, lease.id)
        want = want._replace(limits=lease.limits, low=lease.low, parkable=lease.parkable)
        id = self.join(lease.holder.uid, want)
        verdict = self.verdicts()[id]
        self.serve(id, verdict) if verdict.grant else self.waiters.pop(id)

    @precondition(lambda self: self.leases)
    @rule(which=PICK)
    def release(self, which):
        id = pick(self.leases, which)
        del self.leases[id], self.use[id]

    @precondition(lambda self: self.leases)
    @rule(which=PICK)
    def die(self, which):
        id = pick(self.leases, which)
        self.dying.append((self.leases.pop(id), self.use.pop(id)))

    @precondition(lambda self: self.leases)
    @rule(which=PICK)
    def fall_idle_or_work_again(self, which):
        lease = pick(self.leases.values(), which)
        self.leases[lease.id] = lease._replace(idle_since=None if lease.idle_since else 1.0)

    @precondition(lambda self: self.leases and not self.blind)
    @rule(which=PICK, working=st.booleans())
    def work_or_rest(self, which, working):
        lease = pick(self.leases.values(), which)
        self.leases[lease.id] = lease._replace(working=working)

    @precondition(lambda self: self.leases and not self.blind)
    @rule(which=PICK, offer=st.sampled_from([None, Offer("later"), Offer("now"), Offer("now")]))
    def offer_to_park(self, which, offer):
        lease = pick(self.leases.values(), which)
        self.leases[lease.id] = lease._replace(offer=offer if len(lease.parts) == 1 else None)

    @rule()
    def users_take_turns(self):
        self.take_turns()

    @rule(user=st.integers(0, 2), uuid=GPUS)
    def a_parked_job_asks_to_come_back(self, user, uuid):
        id = self.join(user, Want(Size(), 1, (uuid,), returning=True))
        assert not self.verdicts()[id].barred
        del self.waiters[id]

    @rule()
    def driver_clears_up(self):
        self.dying.clear()

    @precondition(lambda self: self.waiters)
    @rule(which=PICK)
    def stop_or_resume(self, which):
        waiter = pick(self.waiters.values(), which)
        self.waiters[waiter.id] = waiter._replace(stopped=not waiter.stopped)

    @rule(uuid=GPUS, gibibytes=st.sampled_from([0, 1, 6]))
    def outsider_comes_or_goes(self, uuid, gibibytes):
        known = [*self.leases.values(), *(lease for lease, _ in self.dying)]
        if self.blind and gibibytes and any(uuid in lease.parts for lease in known):
            return  # The documented limit of promise 1.
        self.outsiders[uuid] = min(
            gibibytes * GiB, CAPACITY[uuid] - self.used(uuid) + self.outsiders[uuid]
        )

    @invariant()
    def no_gpu_idles_behind_a_waiter(self):
        """With no lease left to wait for, anyone whose cards are empty means that someone goes."""
        if not self.leases and not self.dying:
            able = [
                w
                for w in self.waiters.values()
                if not w.stopped and sum(map(self.is_open, w.want.gpus)) >= w.want.count
            ]
            assert not able or any(verdict.grant for verdict in self.verdicts().values())

    @invariant()
    def no_gpu_idles_behind_an_idle_lease(self):
        """With only idle leases left, a small request for an empty card lets someone go."""
        if not self.blind and not self.dying and all(e.idle_since for e in self.leases.values()):
            used = {uuid for lease in self.leases.values() for uuid in lease.parts}
            empty = tuple(u for u in CAPACITY if u not in used and self.is_open(u))
            if empty:
                newcomer = self.join(3, Want(Size(share=0.25), 1, empty))
                assert any(verdict.grant for verdict in self.verdicts().values())
                del self.waiters[newcomer]

    @invariant()
    def low_waiters_take_nothing_from_normal_ones(self):
        everyone, verdicts = self.waiters, self.verdicts()
        self.waiters = {id: waiter for id, waiter in everyone.items() if not waiter.want.low}
        for id, verdict in self.verdicts().items():
            assert verdict.grant == verdicts[id].grant
        self.waiters = everyone

    @invariant()
    def a_waiter_that_rules_hold_back_reserves_nothing(self):
        everyone, verdicts = self.waiters, self.verdicts()
        self.waiters = {
            id: waiter
            for id, waiter in everyone.items()
            if waiter.stopped or not waiter._replace(barred=verdicts[id].barred).is_held_back
        }
        if len(self.waiters) < len(everyone):
            for id, verdict in self.verdicts().items():
                assert verdict.grant == verdicts[id].grant
        self.waiters = everyone

    @invariant()
    def load_lets_no_light_job_pass_its_users_other_jobs(self):
        unknown = Want(SMALL[0], 1, tuple(CAPACITY), auto=True)
        light = unknown._replace(load=Load(0.01, 0.01, 1))
        for room, user in itertools.product(rooms(self.snapshot()).values(), range(3)):
            for seen in ((), tuple(CAPACITY)):
                wants = (want._replace(seen_working=seen) for want in (unknown, light))
                assert len({bar(room, want, user, 0) for want in wants}) == 1

    @invariant()
    def earlier_releases_keep_no_gpu_for_a_waiter_that_may_not_have_it(self):
        for id, verdict in self.verdicts().items():
            if verdict.barred:
                waiter = self.waiters[id]._replace(barred=verdict.barred)
                data = records.encode(waiter)
                record = json.loads(data)
                is_read = record.keys() & {"arrival", "low_arrival", "limited_arrival"}
                assert not (is_read and set(record["gpus"]) & set(verdict.barred))
                assert records.decode(records.name_of(waiter), data)[2:4] == waiter[2:4]

    @invariant()
    def leases_are_parked_only_if_they_offer_it_and_are_needed(self):
        everyone = self.leases, self.use

        def fits_without(ids, waiter):
            self.leases, self.use = ({k: v for k, v in d.items() if k not in ids} for d in everyone)
            fits = self.verdicts()[waiter.id].fits.values()
            self.leases, self.use = everyone
            return sum(not fit.cause for fit in fits) >= waiter.want.count

        verdicts, line = self.verdicts(), self.waiters
        parked = [id for verdict in verdicts.values() for id in verdict.parks]
        assert len(parked) == len(set(parked))
        for id, verdict in verdicts.items():
            for lease in map(self.leases.get, verdict.parks):
                assert lease.offer.when == "now"
                assert not (lease.low and line[id].want.low)
        if parked and len(line) == 1 and not self.policy:
            [waiter] = line.values()
            assert fits_without(parked, waiter)
            assert not any(fits_without(set(parked) - {id}, waiter) for id in parked)

    def teardown(self):
        """Promise 6: everyone is served although small jobs keep coming, from every user.

        At first those jobs pass the waiters that idle leases keep out. Then these leases end too.
        """
        self.dying.clear()
        self.outsiders = dict.fromkeys(CAPACITY, 0)
        self.waiters = {id: w._replace(stopped=False) for id, w in self.waiters.items()}
        self.waiters = {id: w for id, w in self.waiters.items() if not self.is_reserved_against(w)}
        present = {id for id, waiter in self.waiters.items() if not waiter.want.low}
        # At the limit, a user's own small jobs may go ahead of that user's large one.
        newcomers = range(3, 6) if self.policy else range(3)
        for round in range(60 * (len(present) + 1)):
            if not present & set(self.waiters):
                return
            if sum(not waiter.want.low for waiter in self.waiters.values()) < len(present) + 3:
                for user in newcomers:
                    self.join(user, Want(Size(share=0.25), 1, tuple(CAPACITY)))
            if round < 10:  # After that, the hour is over for which a waiter can be passed.
                self.take_turns()
            self.serve_all()
            self.dying.clear()
            ending = [
                n for n, e in enumerate(self.leases.values()) if round > 9 or not e.idle_since
            ]
            if ending:  # It dies with its memory in use, and the line is looked at just then.
                self.grow(ending[0], 1.0)
                self.die(ending[0])
        raise AssertionError("a waiter starved")


TestServer = Server.TestCase
# To shrink a failing history would take many minutes.
TestServer.settings = settings(
    max_examples=150, stateful_step_count=40, phases=[Phase.generate], report_multiple_bugs=False
)


def blind_card(used, *, measured, now):
    """A lease that remembers a 2 GiB outsider, with a whole-GPU waiter and a small one behind."""
    holder = Holder(1, "user", 1, on_host=False)
    reading = Reading(Card(0, "GPU-a", "model"), 16 * GiB, 0, used, itemised=False)
    lease = Lease("0", holder, {"GPU-a": Part(4 * GiB, 0, 2 * GiB, measured)}, Size(share=0.25))
    wants = Want(Size(), 1, ("GPU-a",)), Want(Size(share=0.25), 1, ("GPU-a",))
    waiters = tuple(Waiter(str(n), holder, want, n, n) for n, want in enumerate(wants, 1))
    return queue.decide(Snapshot((reading,), (lease,), waiters, now=now), lambda a, b: 2)


def test_an_outsider_that_is_only_remembered_does_not_starve_a_waiter():
    assert blind_card(3 * GiB, measured=1000, now=1010)["2"].grant
    assert not blind_card(3 * GiB, measured=1000, now=2000)["2"].grant
    assert blind_card(6 * GiB, measured=1000, now=2000)["2"].grant


def test_room_is_not_kept_for_a_container_that_will_not_see_it():
    screen = (Process(9, 3 * GiB, "display"),)
    reading = Reading(Card(0, "GPU-a", "model"), 16 * GiB, 0, 3 * GiB, processes=screen)
    boxed = Waiter("1", Holder(1, "a", 1, False), Want(Size(), 1, ("GPU-a",)), 1, 1)
    host = Waiter("2", Holder(2, "b", 2, True), Want(Size(share=0.25), 1, ("GPU-a",)), 2, 2)
    verdicts = queue.decide(Snapshot((reading,), (), (boxed, host)), lambda a, b: 2)
    assert (bool(verdicts["1"].grant), bool(verdicts["2"].grant)) == (False, True)


def test_a_waiter_that_old_releases_cannot_read_does_not_rely_on_one_to_wake_it():
    holder, plain = Holder(1, "a", 1, True), Want(Size(share=0.25), 1, ("GPU-a",))
    limited = plain._replace(limits=(Limit("GPU-a", Size(share=0.5), "job"),))
    line = [Waiter(str(n), holder, w, n, n) for n, w in enumerate([plain, limited, limited, plain])]
    assert [queue.guide(line, waiter) for waiter in line] == [None, None, line[1], line[2]]
