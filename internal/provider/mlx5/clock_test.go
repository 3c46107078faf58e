package mlx5

import (
	"math/big"
	"testing"
)

func TestTheClockDoesNotOverflowForAnOldStamp(t *testing.T) {
	rule := clockRule{Nsec: 1_700_000_000e9, Cycles: 12345, Frac: 99, Mult: 1717986918, Shift: 28, Mask: 1<<41 - 1}
	for _, ahead := range []int64{0, 1, -1, 1 << 39, -1 << 39} {
		product := new(big.Int).Mul(big.NewInt(ahead), big.NewInt(int64(rule.Mult)))
		want := int64(rule.Nsec) + product.Rsh(product, uint(rule.Shift)).Int64()
		if got := rule.time(rule.Cycles + uint64(ahead)).UnixNano(); got < want-1 || got > want+1 {
			t.Errorf("%d ticks on is %d, and not %d", ahead, got, want)
		}
	}
}
