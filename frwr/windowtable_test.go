package frwr

import "testing"

func TestChainsOfWindowsStayShort(t *testing.T) {
	for _, stride := range []uint32{1, 3, 64, 256} {
		var table windowTable
		regions := make([]Region, 20_000)
		for i := range regions {
			regions[i].windowKey = uint32(i) * stride << keyByteBits
			table.add(&regions[i])
		}
		steps := 0
		for i := range regions {
			r := &regions[i]
			for at := *table.bucket(r.windowKey); at != r; at = at.sameHash {
				steps++
			}
		}
		if steps > 2*len(regions) {
			t.Errorf("stride %d: finding %d windows passes %d others", stride, len(regions), steps)
		}
		for i := range regions {
			r := &regions[i]
			if table.find(r.windowKey) != r || table.find(nextKey(r.windowKey)) != nil {
				t.Fatalf("key %#x finds the wrong region", r.windowKey)
			}
			if table.remove(r); table.find(r.windowKey) != nil {
				t.Fatalf("key %#x is found after its removal", r.windowKey)
			}
		}
	}
}
