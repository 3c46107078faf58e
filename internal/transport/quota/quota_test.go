package quota

import (
	"testing"
	"testing/synctest"
)

func TestAccountsGetTheirTurnInOrder(t *testing.T) {
	pool, woken := NewPool(10, 10), 0
	first, second, third := pool.Open(nil), pool.Open(func() { woken++ }), pool.Open(func() {})
	var held, large, small Charge
	if !first.Try(&held, 6) || second.Try(&large, 8) {
		t.Fatal("the limit does not hold")
	}
	if third.Try(&small, 1) {
		t.Fatal("a small charge passed the large one that waits")
	}
	first.Release(&held)
	if woken != 1 || !second.Try(&large, 8) || !third.Try(&small, 1) {
		t.Fatalf("the line did not move, after %d wake-ups", woken)
	}
}

func TestAnAccountAtItsShareHoldsUpNoOther(t *testing.T) {
	pool := NewPool(10, 4)
	greedy, other := pool.Open(nil), pool.Open(nil)
	var a, b, c Charge
	if !greedy.Try(&a, 4) || greedy.Try(&b, 1) || !greedy.Full() || !other.Try(&c, 3) || other.Full() {
		t.Fatalf("the charges are %v, %v and %v", a, b, c)
	}
}

func TestChargesThatEachWantMoreDoNotWaitForEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := NewPool(10, 10)
		account := pool.Open(nil)
		var a, b Charge
		account.Wait(&a, 5)
		account.Wait(&b, 5)
		account.Wait(&a, 5) // the one that may pass the limit
		go account.Wait(&b, 5)
		synctest.Wait()
		if used, waits := pool.Stats(); used != 15 || waits != 1 {
			t.Fatalf("%d are in use, after %d waits", used, waits)
		}
		account.Release(&a)
		synctest.Wait()
		if used, _ := pool.Stats(); used != 10 {
			t.Fatalf("%d are in use", used)
		}
	})
}
