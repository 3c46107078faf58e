package connectx

// budget bounds what an adapter's objects take of the host's memory. Their
// lists may name one page again and again, so the guest's own size is no bound.
type budget struct{ used int }

const (
	budgetBytes = 1 << 30
	// These are roughly what each costs in Go's heap.
	keyCost, queueCost, ringPageCost = 128, 1024, 32
)

func (b *budget) affords(bytes int) bool { return bytes <= budgetBytes-b.used }

func (r *Ring) cost() int { return queueCost + len(r.rest)*ringPageCost }
