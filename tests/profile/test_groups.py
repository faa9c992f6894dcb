from ebpf_trace.profile.communicators import Communicator
from ebpf_trace.profile.groups import with_members
from ebpf_trace.profile.model import CommunicatorTime, InFlight, Process, Request

PAIR = Communicator(7, (), 2)


def user(rank, launch="a"):
    return Process(rank, "python", rank, 4, launch=launch, communicators=(CommunicatorTime(PAIR, 1, 1),))


def test_a_group_gets_its_members_once_all_of_them_have_used_it():
    wait = InFlight("torch", "Work.wait", 1, communicator=PAIR, requests=(Request("barrier", communicator=PAIR),))
    first, second = with_members([user(1), Process(3, "python", 3, 4, launch="a", in_flight=(wait,))])
    [call] = second.in_flight
    found = {first.communicators[0].communicator, call.communicator, call.requests[0].communicator}
    assert found == {Communicator(7, ((1, 2, 2),), 2)}


def test_ranks_of_other_launches_are_no_members():
    processes = [user(1), user(3, launch="b")]
    assert list(with_members(processes)) == processes
