package mlx5

import "testing"

func TestKeysGoRoundAndPassThoseInUse(t *testing.T) {
	var pairs pairTable
	next := func(want uint32) *QP {
		t.Helper()
		key, err := pairs.reserve()
		if err != nil || key != want {
			t.Fatalf("reserved %#x, %v; want %#x", key, err, want)
		}
		q := &QP{key: key}
		pairs.add(q)
		return q
	}
	next(firstKey)
	pairs.remove(next(firstKey + 1))
	next(firstKey + 2)

	pairs.last = noPair - 2
	last := next(noPair - 1)
	next(firstKey + 1)
	next(firstKey + 3)
	if pairs.find(last.key|0xab000000) != last || pairs.find(0) != nil || pairs.find(noPair) != nil {
		t.Error("find must go by 24 bits, and know no queue pair at either end")
	}
	if pairs.remove(last); pairs.leaves[last.key>>leafBits].Load() != nil {
		t.Error("an empty leaf was kept")
	}
}

func TestRemovingAQueuePairSparesTheHeirToItsNumber(t *testing.T) {
	var pairs pairTable
	old, heir := &QP{key: 7}, &QP{key: 7}
	pairs.add(old)
	pairs.add(heir)
	const word = 7<<24 | 0x0a // the key, big-endian, after an opcode
	if old.isListedAs(word) || !heir.isListedAs(word) || unlisted.isListedAs(0) {
		t.Error("a poll that remembers a queue pair must agree with find")
	}
	if pairs.remove(old); pairs.find(7) != heir {
		t.Error("the heir is gone")
	}
	if pairs.remove(heir); heir.isListedAs(word) {
		t.Error("a queue pair is listed after its removal")
	}
}
