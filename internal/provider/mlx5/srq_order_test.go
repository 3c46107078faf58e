package mlx5

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestASharedQueueTakesTheNearestFreeEntry(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		length := 2 << rapid.IntRange(0, 8).Draw(t, "log of the length")
		s, held := &SRQ{free: make([]uint64, (length+63)/64)}, rapid.IntRange(0, length-1).Draw(t, "held")
		distances := rapid.SliceOfNDistinct(rapid.IntRange(1, length-1), 1, -1, rapid.ID).Draw(t, "the order of completion")
		for _, distance := range distances {
			s.markFree(uint16((held + distance) % length))
		}
		at := uint16(held)
		for _, distance := range slices.Sorted(slices.Values(distances)) {
			if at = s.takeAfter(at); int(at) != (held+distance)%length {
				t.Fatalf("it took entry %d, and not %d", at, (held+distance)%length)
			}
		}
	})
}
