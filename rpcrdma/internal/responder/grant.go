package responder

import (
	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
)

const (
	// assuredCredits is the grant that a connection can reach whatever the others hold.
	assuredCredits = 16
	// refusalsPerTry keeps a connection that cannot grow off the lock that all share.
	refusalsPerTry = 256
)

// grant is the credits that replies give. Each has a receive, which its call keeps until
// the reply, so a peer that obeys the grant finds one posted.
type grant struct {
	link    *link.Link
	account *quota.Account // for the receives beyond assuredCredits
	charge  quota.Charge

	first, credits, most int
	// held counts the receives in which cancelled handlers still have their arguments.
	held int
	// extra counts the receives that were claimed to stand in for those.
	extra    int
	lowered  bool // to one, for good
	refusals int
}

// offered is what the next reply grants.
func (g *grant) offered() uint32 {
	if g.lowered {
		return 1
	}
	return uint32(max(g.credits-max(g.held-g.extra, 0), 1))
}

// follow doubles the grant of a peer that asks for more, as far as memory allows. Step
// by step suits Linux's client, which posts its receives late.
func (g *grant) follow(asked uint32) {
	if asked > uint32(g.credits) && g.credits < g.most {
		g.raise()
	}
}

func (g *grant) raise() {
	g.refusals--
	if g.lowered || g.refusals > 0 {
		return
	}
	more := min(g.credits, g.most-g.credits)
	var cost quota.Charge
	if g.credits+more > assuredCredits && !g.account.TryNow(&cost, int64(more*g.link.SlotCost())) {
		g.refusals = refusalsPerTry
		return
	}
	if !g.link.Claim(more) {
		g.account.Release(&cost)
		return
	}
	g.credits += more
	g.charge.Merge(&cost)
}

// shrink goes back to the first grant.
func (g *grant) shrink() {
	if keep := min(g.first+g.held, g.credits); keep < g.credits {
		g.link.Unclaim(g.credits - keep)
		g.credits = keep
		g.account.Release(&g.charge)
	}
}

func (g *grant) end() { g.account.Release(&g.charge) }

// holdSlot takes one receive out of the grant. The last one needs another in its place.
func (g *grant) holdSlot() bool {
	if g.held+1 >= g.credits+g.extra {
		if !g.link.Claim(1) {
			return false
		}
		g.extra++
	}
	g.held++
	return true
}

func (g *grant) freeSlot() { g.held-- }

// LowerGrant gives one credit from now on, so that a busy peer soon has no call here.
func (r *Responder) LowerGrant() { r.grant.lowered = true }

// Grant is what a reply would grant now.
func (r *Responder) Grant() uint32 { return r.grant.offered() }

// Grow takes a peer's wish for credits that no call can carry.
func (r *Responder) Grow(asked uint32) { r.grant.follow(asked) }

// Shrink takes the peer's word that it has at most the first grant in flight.
func (r *Responder) Shrink() { r.grant.shrink() }
